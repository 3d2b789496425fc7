"""Why a deployment will not reach its spec without help."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from llmscaler.api.spec import Spec
from llmscaler.plan.engine import Engine
from llmscaler.plan.fleet import SCHEDULING_PATIENCE, Fleet
from llmscaler.plan.world import Pod, Trouble, World


def stalls(world: World, spec: Spec, fleet: Fleet, now: datetime) -> Iterator[Trouble]:
    if world.service_rejection and world.service_port != spec.service.port:
        yield world.service_rejection.trouble
    short_of_pods = fleet.to_start or any(e.planned_size < n for e, n in fleet.staying.items())
    if world.pod_rejection and short_of_pods:
        yield world.pod_rejection.trouble
    if fleet.backing_off and short_of_pods:
        last = fleet.failures[-1]
        message = f"{len(fleet.failures)} pods failed lately; {last.pod}: {last.message}"
        yield Trouble("ReplacementBackOff", message)
    if spec.paused and any(pod.state and pod.state.load.queued for pod in world.activators):
        yield Trouble(
            "Paused", "requests are waiting for the model to wake, but spec.paused is set"
        )
    if unresponsive := [engine.name for engine in fleet.kept if engine.unresponsive]:
        message = (
            f"{len(unresponsive)} engines show no progress at once; they are replaced one at a time"
        )
        yield Trouble("EnginesUnresponsive", message)
    gpus_are_coming_back = any(pod.leaving and pod.node for pod in world.pods)
    for engine in fleet.staying:
        for pod in engine.pods:
            early = gpus_are_coming_back or now - pod.created < SCHEDULING_PATIENCE
            if pod.trouble and not pod.leaving and not (pod.unschedulable and early):
                yield Trouble(
                    pod.trouble.reason,
                    f"{pod.name}: {pod.trouble.message}{_hint(pod, spec, fleet)}",
                )
        yield from _engine_stalls(engine, now)
    waits_for_nothing = not (fleet.staying or fleet.leaving or fleet.to_start or spec.paused)
    if fleet.standing_in and waits_for_nothing:
        yield Trouble("RolloutBlocked", f"rollout.maxSurge is 0{_ALLOW_DOWNTIME}")


_ALLOW_DOWNTIME = "; to stop an old engine first, set rollout.maxUnavailable to 1"


def _hint(pod: Pod, spec: Spec, fleet: Fleet) -> str:
    rolling = any(engine.revision != spec.revision for engine in fleet.standing_in)
    return (
        _ALLOW_DOWNTIME
        if rolling and pod.unschedulable and not spec.rollout.max_unavailable
        else ""
    )


def _engine_stalls(engine: Engine, now: datetime) -> Iterator[Trouble]:
    if engine.resize and engine.resize.phase == "Refused":
        yield Trouble("ResizeRefused", f"{engine.name}: {engine.resize.message}")
    if engine.state and engine.state.placement_problem:
        yield Trouble("RanksUnknown", f"{engine.name}: {engine.state.placement_problem}")
    timeout = engine.revision.health.startup_timeout_seconds
    for pod in engine.pods:
        waited = now - (pod.gate_changed or pod.created)
        if not pod.gate and not pod.leaving and waited > timedelta(seconds=timeout):
            problem = engine.state.problem if engine.state else "its sidecar is silent"
            cause = problem or (
                "the engine has not opened its port" if pod.leads else "it has no rank"
            )
            yield Trouble("StartupTimeout", f"{pod.name} is not serving after {timeout} s: {cause}")
