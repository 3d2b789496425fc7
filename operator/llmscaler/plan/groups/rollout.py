"""Rollout: when old engines go, and how many new ones may start beside them."""

from dataclasses import replace
from datetime import datetime, timedelta

from llmscaler.api.spec import Revision, Spec
from llmscaler.api.status import RolloutStatus, Status
from llmscaler.plan.groups import gangs, health, sizing
from llmscaler.plan.groups.replica_plan import ReplicaPlan, Rollout
from llmscaler.state.group import Group
from llmscaler.state.world import World

# The kubelet's words for a pod that names a node with no room.
_NODE_IS_FULL = "Node didn't have enough resource"


def replace_outdated(
    plan: ReplicaPlan,
    world: World,
    spec: Spec,
    engines: list[Group],
    fallback: Revision | None,
    now: datetime,
) -> ReplicaPlan:
    assert world.deployment
    lacks_room, timed_out = _lacks_room(plan), has_waited_for_room(world, spec, now)
    spare = [*plan.surplus, *(engine for engine, n in plan.staying.items() if engine.size > n)]
    # Also while what makes room is leaving, or the wait would start again and take it back.
    is_making_room = any(engine.leaving or engine.lasting_size < engine.size for engine in spare)
    makes_room = any(engine.resize_failed for engine in engines) or (
        spare and (lacks_room or (is_making_room and timed_out))
    )
    # It is over once the last old engine is deleted, so that the next starts with a new wait.
    has_old = any(
        engine.revision != spec.revision and engine.leader and not engine.leader.terminating
        for engine in engines
    )
    if not (fallback or makes_room or has_old):
        return plan
    before = world.deployment.status.rollout
    waits_since = (before.no_room_since if before else None) or now
    status = RolloutStatus(
        placed_ranks=_most_placed(plan, spec, engines, fallback, world.deployment.status),
        desired_ranks=before.desired_ranks if before and timed_out else _wanted_sizes(plan)[0],
        no_room_since=waits_since if lacks_room or timed_out else None,
    )
    limits = _limits(
        plan, spec, engines, fallback, status, timed_out=timed_out, lacks_room=lacks_room
    )
    outdated = [engine for engine in plan.healthy if engine.revision != spec.revision]
    outdated.sort(key=lambda engine: engine.displaced)
    plan = replace(plan, rollout=limits).retiring(outdated, limits.floor, "the spec has changed")
    for engine in plan.resize_failed:
        floor = limits.floor
        if engine.revision == spec.revision:
            # On a full cluster, its replacement needs its GPUs.
            is_in_the_way = timed_out and (lacks_room or engine.leaving)
            floor = 0 if is_in_the_way else sizing.reachable(spec, spec.replicas)
        plan = plan.retiring([engine], floor, engine.failure or "")
    return plan


def start_within_surge(plan: ReplicaPlan, spec: Spec, now: datetime) -> ReplicaPlan:
    if not plan.missing:
        return plan
    to_start = min(len(plan.missing), _room(plan, spec, now))
    plan = replace(plan, awaits_room=not to_start)
    if not to_start and _is_at_a_standstill(plan, spec):
        to_start = 1
    *fallback, batch = plan.new_pods
    # It has made way for a repair, and would take the quota back before that is tried again.
    is_over_quota = any(
        b.problem and b.problem.is_lack_of_room and plan.lacks_pods(b) for b in fallback
    )
    if is_over_quota and health.of_revision(plan.failures, spec.revision):
        to_start = 0
    return replace(plan, new_pods=(*fallback, replace(batch, to_start=to_start)))


def has_waited_for_room(world: World, spec: Spec, now: datetime) -> bool:
    status = world.deployment.status.rollout if world.deployment else None
    since = status.no_room_since if status else None
    return now - (since or now) >= timedelta(seconds=spec.rollout.scheduling_timeout_seconds)


def _limits(
    plan: ReplicaPlan,
    spec: Spec,
    engines: list[Group],
    fallback: Revision | None,
    status: RolloutStatus,
    *,
    timed_out: bool,
    lacks_room: bool,
) -> Rollout:
    total, new_engine = _wanted_sizes(plan)
    size, one_engine = total, new_engine
    if timed_out:
        # The cluster may be too small for the size. Growth since then must still be tried.
        if not fallback or total <= status.desired_ranks:
            size = min(total, status.placed_ranks or total)
        # An old engine can make room only as a whole, and may be larger than any new one.
        old = (engine.size for engine in engines if engine.revision != spec.revision)
        one_engine = max(one_engine, min(old, default=0))
    if (unavailable := spec.rollout.max_unavailable) is not None:
        allowance = unavailable * one_engine
        # A cluster that is too small is no reason to stop the last engine. Nor is its own size,
        # unless it is in the way: it would be repaired and retired in turn.
        for_the_last = allowance if lacks_room else unavailable * new_engine
        floor = max(size - allowance, min(total - for_the_last, 1))
        return Rollout(status, timed_out, floor, floor)
    if total and (spec.rollout.max_surge == 0 or timed_out):
        floor = max(size - one_engine, 1)
        # The last engine makes way for nothing, so it may as well have the whole size. A second
        # one would be retired as soon as it served.
        is_alone = all(engine.revision in (fallback, spec.revision) for engine in engines)
        takes_all = size <= one_engine and is_alone and fallback and total <= fallback.max_ranks
        return Rollout(status, timed_out, floor, total if takes_all else floor)
    return Rollout(status, timed_out, total, total)


def _most_placed(
    plan: ReplicaPlan, spec: Spec, engines: list[Group], fallback: Revision | None, stored: Status
) -> int:
    """The floor is counted from this high-water mark, which the status keeps.

    Counted from what runs now, it would sink with each engine that makes way in vain.
    """
    total, one_engine = _wanted_sizes(plan)
    placed = {engine: _placed_ranks(engine, spec) for engine in engines}
    placed_now = sum(placed.values())
    before = (
        stored.rollout.placed_ranks if stored.rollout else max(stored.ready_replicas, placed_now)
    )
    # Repair stops short of the size by the allowance. That must not pass for a small cluster,
    # or the allowance would be taken a second time.
    repaired = sum(ranks for engine, ranks in placed.items() if engine.revision == fallback)
    stops_short = before < total - _unavailable_engines(spec) * one_engine <= repaired
    return max(before, placed_now, total if stops_short else 0)


def _wanted_sizes(plan: ReplicaPlan) -> tuple[int, int]:
    """In all, and of the largest engine."""
    shares = [*plan.staying.values(), *plan.missing]
    return sum(shares), max(shares, default=0)


def _unavailable_engines(spec: Spec) -> int:
    """Before any wait for room has timed out."""
    return spec.rollout.max_unavailable or int(not spec.rollout.max_surge)


def _placed_ranks(engine: Group, spec: Spec) -> int:
    """An old engine may not grow into its pods, and one with too few pods will not start."""
    # The GPUs of one that has stopped may be another's before we hear that it has ended.
    holding = (pod for pod in engine.pods if not (pod.ended or pod.progress.stopped_at))
    pods = sum(pod.node is not None for pod in holding)
    placed = pods // engine.revision.nodes * engine.revision.ranks_per_pod
    if placed < engine.revision.min_ranks or (engine.displaced and not engine.works):
        return 0
    # While its sidecar is silent, its size is read from gates, which close as it leaves.
    size_is_known = engine.works and (engine.placement or not engine.leaving)
    is_old = engine.revision != spec.revision
    return min(placed, engine.size) if is_old and size_is_known else placed


def _lacks_room(plan: ReplicaPlan) -> bool:
    batch, wants_engines = plan.new_pods[-1], bool(plan.missing)
    pods = [pod for engine in plan.staying for pod in engine.pods]
    if any(pod.unschedulable for pod in pods):
        return True
    if gangs.last_failure(plan.failed_placements, batch.revision):
        return wants_engines or not all(engine.has_room for engine in plan.staying)
    last = health.of_revision(plan.failures, batch.revision)[-1:]
    if last and _NODE_IS_FULL in last[0].message and (wants_engines or not all(p.ip for p in pods)):
        return True
    over_quota = batch.rejection is not None and batch.rejection.problem.is_lack_of_room
    return over_quota and (wants_engines or plan.lacks_pods(batch))


def _room(plan: ReplicaPlan, spec: Spec, now: datetime) -> int:
    """How many engines may start. One that is replaced counts for as long as it holds GPUs."""
    surge = spec.rollout.max_surge
    is_repairing = len(plan.new_pods) > 1
    displaced = [e for e in plan.kept_for_capacity if e.displaced and e in plan.healthy]
    old = [e for e in plan.kept if e.revision != spec.revision or e in displaced]
    draining = [
        engine
        for engine in plan.leaving
        if (engine.revision != spec.revision or engine.displaced or is_repairing)
        and any(not pod.ended and (pod.deadline or now) >= now for pod in engine.pods)
    ]
    most_retired = surge
    if any(engine.revision != spec.revision for engine in draining):
        most_retired += _unavailable_engines(spec)
    # Any more than that were lost, and their replacements do not wait.
    in_use = len(old) + plan.to_start + min(len(draining), most_retired)
    return max(len(plan.missing) + surge - in_use, 0)


def _is_at_a_standstill(plan: ReplicaPlan, spec: Spec) -> bool:
    """Many small old engines can use up the surge without any of them being free to go."""
    current = plan.staying_of(spec.revision)
    if plan.leaving or not all(e.routable and e.size >= n for e, n in current.items()):
        return False
    is_short = plan.capacity < sizing.reachable(spec, spec.replicas)
    is_a_repair = any(engine.revision == spec.revision for engine in plan.resize_failed)
    return bool(spec.rollout.max_surge or is_a_repair or (is_short and not plan.capacity_is_coming))
