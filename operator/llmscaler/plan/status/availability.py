"""Whether a client would get an answer, whatever is still rolling or draining."""

from llmscaler.api.spec import Spec
from llmscaler.api.status import Status, UnfinishedStart
from llmscaler.plan.groups.replica_plan import ReplicaPlan
from llmscaler.plan.status.conditions import ConditionUpdate
from llmscaler.state.world import Problem, World, digest_of_engine

CONDITION = "Available"
_ASLEEP = ("Sleeping", "Waking")
_UNFINISHED = Problem("StartUnfinished", "it was still starting")


def can_wake(world: World, spec: Spec) -> bool:
    return spec.activator_revision is not None and not world.hpa


def unfinished_start(
    world: World, spec: Spec, plan: ReplicaPlan, problem: Problem | None, before: Status
) -> UnfinishedStart | None:
    has_served = any(engine.revision == spec.revision for engine in plan.routable)
    if has_served or not can_wake(world, spec):
        return None
    revision, last = digest_of_engine(spec.revision), before.unfinished_start
    last = last if last and last.revision == revision else None
    if spec.replicas == 0 or (last and not problem):
        return last
    cause = problem or _UNFINISHED
    return UnfinishedStart(revision=revision, reason=cause.reason, message=cause.message)


def available(
    world: World, spec: Spec | None, start: UnfinishedStart | None, before: Status
) -> ConditionUpdate:
    leaders = (pod for pod in world.pods if pod.owned and pod.leads and not pod.ended)
    if any(pod.gate and pod.ready for pod in leaders):
        return ConditionUpdate(CONDITION, "True", "Serving", "an engine takes requests")
    holds_requests = any(pod.owned and pod.gate and pod.ready for pod in world.proxies)
    if spec and can_wake(world, spec) and holds_requests:
        slept = any(c.type == CONDITION and c.reason in _ASLEEP for c in before.conditions)
        if spec.replicas == 0 and not (start or spec.paused):
            return ConditionUpdate(CONDITION, "True", "Sleeping", "a request wakes it")
        if spec.replicas and slept and (start is None or start.reason == _UNFINISHED.reason):
            return ConditionUpdate(CONDITION, "True", "Waking", "requests wait for an engine")
    if spec and spec.replicas == 0 and not can_wake(world, spec):
        return ConditionUpdate(CONDITION, "False", "ScaledToZero", "nothing would wake it")
    return ConditionUpdate(CONDITION, "False", "NoEngineServes", "no engine takes requests")
