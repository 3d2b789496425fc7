"""Which engines stay, which leave and how many start: the steps, in their order."""

from datetime import datetime

from llmscaler.api.status import Status
from llmscaler.plan.groups import repair, rollout, scale
from llmscaler.plan.groups.replica_plan import Fleet
from llmscaler.state.group import Group
from llmscaler.state.world import World


def plan_replicas(world: World, engines: list[Group], now: datetime) -> Fleet:
    if world.deployment is None:
        return plan_unowned(engines)
    spec = world.deployment.spec
    if spec is None or spec.paused:
        return repair.while_paused(world, paused_size(world.deployment.status), engines, now)
    fleet = repair.remove_failed(world, spec, engines, now)
    fleet = scale.scale(
        fleet, spec, has_waited_for_room=rollout.has_waited_for_room(world, spec, now)
    )
    fallback = repair.fallback_of(fleet, spec, engines, now)
    fleet = rollout.replace_outdated(fleet, world, spec, engines, fallback, now)
    if fallback:
        fleet = repair.during_rollout(fleet, world, spec, fallback, now)
    return rollout.surge(fleet, spec, now)


def plan_unowned(engines: list[Group]) -> Fleet:
    """Finishes only what cannot be undone."""
    leaving = {engine: engine.doom for engine in engines if engine.doom}
    return Fleet(leaving=leaving, standing_in=tuple(e for e in engines if e not in leaving))


def paused_size(status: Status) -> int:
    if status.paused_replicas is not None:
        return status.paused_replicas
    # Paused under an older release, whose desiredReplicas went on following the spec.
    if any(condition.reason == "Paused" for condition in status.conditions):
        return min(status.replicas, status.desired_replicas)
    return status.desired_replicas
