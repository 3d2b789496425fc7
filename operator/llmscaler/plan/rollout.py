"""How many ranks must serve while engines are replaced, and what repairs are made from."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from llmscaler.api.spec import Revision, Spec
from llmscaler.api.status import RolloutStatus
from llmscaler.plan.engine import Engine
from llmscaler.plan.world import World


@dataclass(frozen=True)
class Rollout:
    status: RolloutStatus
    # New pods have found no room for long enough.
    timed_out: bool
    # The fewest ranks that must serve.
    floor: int
    # The size that repair and growth aim for while the new revision has yet to serve.
    repair_size: int


def last_served(world: World, spec: Spec | None, engines: list[Engine]) -> Revision | None:
    serving = [engine.revision for engine in engines if engine.routable]
    if spec and spec.revision in serving:
        return spec.revision
    # None is stored yet just after an upgrade.
    return world.served or next(reversed(serving), None)


def has_waited_for_room(world: World, spec: Spec, now: datetime) -> bool:
    status = world.deployment.status.rollout if world.deployment else None
    since = status.no_room_since if status else None
    return now - (since or now) >= timedelta(seconds=spec.rollout.scheduling_timeout_seconds)


def rollout(
    world: World,
    spec: Spec,
    engines: list[Engine],
    shares: list[int],
    *,
    finds_room: bool,
    fallback: Revision | None,
    now: datetime,
) -> Rollout:
    """`shares` are the sizes of the new engines. `fallback` is set until one of them has served.

    The floor is counted from a high-water mark that the status keeps. Counted from what runs now,
    it would sink with each engine that makes way in vain.
    """
    assert world.deployment
    total, status = sum(shares), world.deployment.status
    placed_now = {engine: _placed_ranks(engine, spec) for engine in engines}
    placed = sum(placed_now.values())
    before = status.rollout or RolloutStatus(
        placed_ranks=max(status.ready_replicas, placed), desired_ranks=total
    )
    timed_out = has_waited_for_room(world, spec, now)
    placed = max(before.placed_ranks, placed)
    # Repair stops short of the size by the allowance. That must not pass for a small cluster,
    # or the allowance would be taken a second time.
    repaired = sum(ranks for engine, ranks in placed_now.items() if engine.revision == fallback)
    allowance = spec.rollout.max_unavailable or int(not spec.rollout.max_surge)
    if before.placed_ranks < total - allowance * max(shares, default=0) <= repaired:
        placed = max(placed, total)
    after = RolloutStatus(
        placed_ranks=placed,
        desired_ranks=before.desired_ranks if timed_out else total,
        no_room_since=None if finds_room and not timed_out else before.no_room_since or now,
    )
    size, one_engine = total, max(shares, default=0)
    if timed_out:
        # The cluster may be too small for the size. Growth since then must still be tried.
        if not fallback or total <= before.desired_ranks:
            size = min(total, placed or total)
        # An old engine can make room only as a whole, and may be larger than any new one.
        old = (engine.size for engine in engines if engine.revision != spec.revision)
        one_engine = max(one_engine, min(old, default=0))
    if (unavailable := spec.rollout.max_unavailable) is not None:
        floor = size - unavailable * one_engine
        return Rollout(after, timed_out, floor, floor)
    if total and (spec.rollout.max_surge == 0 or timed_out):
        floor = max(size - one_engine, 1)
        # The last engine makes way for nothing, so it may as well have the whole size. A second
        # one would be retired as soon as it served.
        is_alone = all(engine.revision in (fallback, spec.revision) for engine in engines)
        takes_all = size <= one_engine and is_alone and fallback and total <= fallback.max_ranks
        return Rollout(after, timed_out, floor, total if takes_all else floor)
    return Rollout(after, timed_out, total, total)


def _placed_ranks(engine: Engine, spec: Spec) -> int:
    """An old engine may not grow into its pods, and one with too few pods will not start."""
    pods = sum(pod.node is not None and not pod.ended for pod in engine.pods)
    placed = pods * engine.revision.ranks_per_pod
    if placed < engine.revision.min_ranks or (engine.displaced and not engine.works):
        return 0
    # While its sidecar is silent, its size is read from gates, which close as it leaves.
    size_is_known = engine.works and (engine.placement or not engine.leaving)
    is_old = engine.revision != spec.revision
    return min(placed, engine.size) if is_old and size_is_known else placed
