"""Scaling: which engines of the current spec stay and at what size, and so which are removed."""

from dataclasses import replace
from math import ceil

from llmscaler.api.spec import Revision, Spec
from llmscaler.plan.groups import sizing
from llmscaler.plan.groups.replica_plan import ReplicaPlan
from llmscaler.state.group import Group


def scale(plan: ReplicaPlan, spec: Spec, *, has_waited_for_room: bool) -> ReplicaPlan:
    updated = [engine for engine in plan.healthy if engine.revision == spec.revision]
    # With no surge, one that works stays until it is evicted.
    displaced = [e for e in updated if e.displaced and (spec.rollout.max_surge or not e.works)]
    current = [engine for engine in updated if engine not in displaced]
    total = sizing.reachable(spec, spec.replicas)
    # Engines kept after a failed resize have their share. The rest is not rounded up for them.
    to_share = total - sum(plan.staying.values())
    while sizing.reachable(spec, to_share) > to_share:
        to_share -= 1
    kept, missing = share_out(spec, to_share, current)
    staying = {**kept, **plan.staying}
    pods_wanted = sum(map(spec.pods_for, [*staying.values(), *missing]))
    placed = sum(pod.node is not None for engine in current for pod in engine.pods)
    # Only if the pods that have room are enough, once they are shared out anew.
    can_make_room = spec.rollout.max_unavailable != 0 and placed >= pods_wanted
    plan = replace(
        plan,
        staying=staying,
        surplus=tuple(engine for engine in current if engine not in kept),
        missing=tuple(missing),
        pods_wanted=pods_wanted,
        may_make_room=can_make_room and has_waited_for_room,
    )

    overshoots = any(e.lasting_size < target <= e.size for e, target in staying.items())
    needed_while_growing = total if plan.keeps_spare_ranks or overshoots else 0
    plan = plan.retiring(plan.surplus, needed_while_growing, "the deployment is shrinking")
    return plan.retiring(displaced, total, "its node is going away")


def share_out(
    revision: Revision, total: int, engines: list[Group]
) -> tuple[dict[Group, int], list[int]]:
    """The engines to keep with their sizes, and the sizes of those that are missing."""
    # One that has found no room is kept only if the others cannot take its ranks.
    running = sum(not (engine.leaving or engine.pods[0].unschedulable) for engine in engines)
    count = sizing.engine_count(revision, total, running)
    best = sorted(
        engines, key=lambda e: keep_priority(e, ceil(total / max(count, 1))), reverse=True
    )
    # In a fixed order, or a change in load would move ranks from one engine to another.
    kept = sorted(best[:count], key=lambda engine: (engine.pods[0].created, engine.name))
    sizes = [engine.planned_size for engine in kept] + [0] * (count - len(kept))
    moving = {
        index
        for index, size in enumerate(sizes)
        if index >= len(kept) or not kept[index].works or size != kept[index].size
    }
    shares = sizing.share_out(revision, total, sizes, moving)
    return dict(zip(kept, shares, strict=False)), shares[len(kept) :]


def keep_priority(
    engine: Group, share: int = 0
) -> tuple[bool, bool, bool, bool, int, float, float]:
    """The lowest are removed first: those that never became ready, then the least loaded."""
    assert engine.leader
    # A silent sidecar may be a busy one.
    load = engine.state.load.requests if engine.state else float("inf")
    scheduled = engine.has_room if engine.is_gang else engine.leader.node is not None
    sound = engine.works and not engine.unresponsive
    # Before the load, or two engines would take turns to grow in each other's place.
    head_start = min(engine.planned_size, share)
    return (
        sound,
        not engine.leaving,
        engine.routable,
        scheduled,
        head_start,
        load,
        -engine.leader.created.timestamp(),
    )
