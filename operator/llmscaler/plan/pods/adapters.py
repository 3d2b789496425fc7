"""Which LoRA adapters each engine is to have."""

from collections.abc import Iterator

from llmscaler.state.world import Pod, Problem, World


def wanted_by(pod: Pod, world: World) -> dict[str, str] | None:
    if pod.revision.lora is None or not pod.leads:
        return None
    spec = world.deployment.spec if world.deployment and pod.owned else None
    if spec and spec.lora and spec.model == pod.revision.model:
        return {each.name: each.source for each in spec.lora.adapters or []}
    # The spec's are for another model. A pod that repairs this one gets what its peers have.
    peers = (each for each in (pod, *world.pods) if each.revision == pod.revision)
    told = (each.progress.intent.adapters for each in peers)
    return next((each for each in told if each is not None), {})


def changing(pod: Pod, world: World) -> list[str]:
    """The names of those that it has yet to load or to unload."""
    wanted, state = wanted_by(pod, world), pod.state
    if wanted is None or state is None or state.adapters is None:
        return []
    return sorted({name for name, _ in wanted.items() ^ state.adapters.items()})


def problems(world: World) -> Iterator[Problem]:
    for pod in world.pods:
        failed = pod.state.adapter_problems if pod.state and not pod.leaving else None
        for name in (each for each in changing(pod, world) if failed and each in failed):
            assert failed
            yield Problem("AdapterFailed", f"{pod.name} serves without {name}: {failed[name]}")
