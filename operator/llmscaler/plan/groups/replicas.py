"""Which engines stay, which leave and how many start: the steps, in their order."""

from datetime import datetime

from llmscaler.api.status import Status
from llmscaler.plan.groups import gangs, repair, rollout, scale
from llmscaler.plan.groups.replica_plan import ReplicaPlan
from llmscaler.state.group import Group
from llmscaler.state.world import World


def plan_replicas(world: World, engines: list[Group], now: datetime) -> ReplicaPlan:
    if world.deployment is None:
        return plan_unowned(engines)
    spec = world.deployment.spec
    if spec is None or spec.paused:
        size = paused_size(world.deployment.status)
        return gangs.paced(repair.while_paused(world, size, engines, now), now)
    plan = repair.remove_failed(world, spec, engines, now)
    plan = scale.scale(
        plan, spec, has_waited_for_room=rollout.has_waited_for_room(world, spec, now)
    )
    fallback = repair.fallback_of(plan, world, spec, engines, now)
    plan = rollout.replace_outdated(plan, world, spec, engines, fallback, now)
    if fallback:
        plan = repair.during_rollout(plan, world, spec, fallback, now)
    return gangs.paced(rollout.start_within_surge(plan, spec, now), now)


def plan_unowned(engines: list[Group]) -> ReplicaPlan:
    """Finishes only what cannot be undone."""
    leaving = {engine: engine.fatal_reason for engine in engines if engine.fatal_reason}
    return ReplicaPlan(
        leaving=leaving, kept_for_capacity=tuple(e for e in engines if e not in leaving)
    )


def paused_size(status: Status) -> int:
    if status.paused_replicas is not None:
        return status.paused_replicas
    # Paused under an older release, whose desiredReplicas went on following the spec.
    if any(condition.reason == "Paused" for condition in status.conditions):
        return min(status.replicas, status.desired_replicas)
    return status.desired_replicas
