"""Times and probes. They reach a running pod in its intent, and replace none."""

from llmscaler.api.sidecar import Intent
from llmscaler.api.spec import Health, LiveSettings, Revision, Spec
from llmscaler.common.models import merged
from llmscaler.plan.pods.desired import drain_cutoff
from llmscaler.state.world import Pod, World

FIRST_PROTOCOL_WITH_SETTINGS = 2


def changes(pod: Pod, world: World) -> Intent | None:
    """What its intent lacks."""
    if pod.state is None or pod.state.protocol < FIRST_PROTOCOL_WITH_SETTINGS:
        return None
    if (wanted := _wanted(pod, world)) != pod.settings:
        return Intent(settings=wanted)
    cutoff = drain_cutoff(pod)
    return Intent(deadline=cutoff) if cutoff and cutoff != pod.progress.intent.deadline else None


def stale(pod: Pod, world: World) -> set[str]:
    """The fields of the spec whose new values its sidecar is too old to take."""
    if pod.state is None or pod.state.protocol >= FIRST_PROTOCOL_WITH_SETTINGS:
        return set()
    has, wanted = _fields(pod.settings), _fields(_wanted(pod, world))
    return {name for name, _ in has.items() ^ wanted.items()}


def with_proven_probe(revision: Revision, world: World) -> Revision:
    """Pods are made with the last probe that passed, and try a new one as those that run do."""
    probe = revision.health.probe
    states = (pod.state for pod in world.pods if pod.state and pod.revision == revision)
    if revision != world.served or any(each.serving and each.probe == probe for each in states):
        return revision
    health = merged(revision.health, Health(probe=world.revisions[-1].health.probe))
    return merged(revision, Revision(model=revision.model, health=health))


def _wanted(pod: Pod, world: World) -> LiveSettings:
    spec: Spec | None = world.deployment.spec if world.deployment and pod.owned else None
    if spec is None or spec.paused or pod in world.proxies:
        return pod.settings
    if pod.revision == spec.revision:
        return spec.settings
    # The new probe may be for another model.
    seconds = spec.gpu.release.timeout_seconds
    return LiveSettings(drain=spec.drain, health=pod.settings.health, release_seconds=seconds)


def _fields(settings: LiveSettings) -> dict[str, object]:
    # The balancers keep that time.
    drain = settings.drain.model_copy(update={"move_after_seconds": None})
    return {
        **{f"drain.{name}": value for name, value in drain.to_dict().items()},
        **{f"health.{name}": value for name, value in settings.health.to_dict().items()},
        "gpu.release.timeoutSeconds": settings.release_seconds,
    }
