"""Which engines stay, which leave and how many start. This is scaling, rollout and repair."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from math import ceil

from llmscaler.api.spec import Spec
from llmscaler.api.status import FailedResize, Failure
from llmscaler.plan import failed_resizes, failures, sizing
from llmscaler.plan.engine import Engine, engines_of
from llmscaler.plan.world import World

# A pod is often unschedulable for a moment, while another gives its GPU back.
SCHEDULING_PATIENCE = timedelta(seconds=10)


@dataclass
class Fleet:
    # The size that each is meant to have.
    staying: dict[Engine, int] = field(default_factory=dict)
    # Unwanted, but serving until there is enough capacity without them.
    standing_in: list[Engine] = field(default_factory=list)
    # With the reason.
    leaving: dict[Engine, str] = field(default_factory=dict)
    to_start: int = 0
    # An engine is wanted, but old ones use up the surge.
    awaits_room: bool = False
    # The pods that the desired size takes.
    pods_wanted: int = 0
    # The API server refuses our pods, as it does while their namespace is being deleted.
    refused: bool = False
    # Recent ones, oldest first. While `backing_off`, no pod is made.
    failures: list[Failure] = field(default_factory=list)
    backing_off: bool = False
    failed_resizes: list[FailedResize] = field(default_factory=list)
    # Those that no engine is asked for again, each with its last failure.
    unreachable_sizes: dict[int, FailedResize] = field(default_factory=dict)

    @property
    def capacity_is_coming(self) -> bool:
        if self.refused or (self.backing_off and self.to_start):
            return False
        return self.to_start > 0 or any(
            (not engine.routable or engine.size < target) and not engine.troubled
            for engine, target in self.staying.items()
        )

    @property
    def keeps_spare_ranks(self) -> bool:
        """Giving them up early would help only an engine that finds no room."""
        if (self.awaits_room or (self.backing_off and self.to_start)) and not self.refused:
            return True
        return self.capacity_is_coming or any(
            engine.troubled and not any(pod.unschedulable for pod in engine.pods)
            for engine, target in self.staying.items()
            if not engine.routable or engine.size < target
        )

    @property
    def kept(self) -> list[Engine]:
        return [*self.staying, *self.standing_in]

    @property
    def routable(self) -> list[Engine]:
        return [engine for engine in self.kept if engine.routable]

    @property
    def counted(self) -> list[Engine]:
        return [*(engine for engine in self.staying if engine.routable), *self.standing_in]

    @property
    def capacity(self) -> int:
        return sum(engine.size for engine in self.counted)


def leave_as_it_is(engines: list[Engine], failed: list[FailedResize] | None = None) -> Fleet:
    """For a deployment that is paused, gone or unreadable: finish only what cannot be undone."""
    fleet = Fleet(failed_resizes=failed or [])
    for engine in engines:
        if engine.doom:
            fleet.leaving[engine] = engine.doom
        else:
            fleet.standing_in.append(engine)
    return fleet


def arrange(world: World, spec: Spec, engines: list[Engine], now: datetime) -> Fleet:
    leaving = {engine: engine.doom for engine in engines if engine.doom}
    leaving |= failures.given_up(engines, now)
    failed = failed_resizes.remembered(world, spec, engines, now)
    unreachable = failed_resizes.given_up(failed)
    # They can never be resized again, so they take no part in the sharing out below.
    unresizable = [e for e in engines if e.resize_failed and e not in leaving]
    stuck = failed_resizes.to_keep(unresizable, spec, unreachable)
    spoilt = [engine for engine in unresizable if engine not in stuck]
    recent = failures.recent(world, spec.revision, [*leaving, *spoilt], now)
    fleet = Fleet(
        leaving=leaving,
        refused=world.pod_rejection is not None,
        failures=recent,
        backing_off=failures.must_wait(recent, spec.revision, now),
        failed_resizes=failed,
        unreachable_sizes=unreachable,
    )
    sound = (engine for engine in engines if engine not in leaving and not engine.resize_failed)
    keepable = sorted(sound, key=_worth, reverse=True)
    outdated = [engine for engine in keepable if engine.revision != spec.revision]
    displaced = [engine for engine in keepable if engine.displaced and engine not in outdated]
    current = [engine for engine in keepable if engine not in outdated + displaced]

    total = sizing.reachable(spec, spec.replicas)
    to_share = total - sum(stuck.values())
    # What is left beside them is not rounded up to a further engine.
    while sizing.reachable(spec, to_share) > to_share:
        to_share -= 1
    # One that has found no room is kept only if the others cannot take its ranks.
    running = sum(not (engine.leaving or engine.pods[0].unschedulable) for engine in current)
    count = sizing.engine_count(spec, to_share, running)
    current.sort(key=lambda engine: _worth(engine, ceil(to_share / max(count, 1))), reverse=True)
    # In a fixed order, or a change in load would move ranks from one engine to another.
    kept = [engine for engine in engines if engine in current[:count]]
    sizes = [engine.planned_size for engine in kept] + [0] * (count - len(kept))
    moving = {
        index
        for index, size in enumerate(sizes)
        if index >= len(kept) or not kept[index].works or size != kept[index].size
    }
    shares = sizing.share_out(spec, to_share, sizes, moving)
    fleet.staying = dict(zip(kept, shares, strict=False)) | stuck
    shares += stuck.values()
    fleet.pods_wanted = sum(map(spec.pods_for, shares))
    fleet.to_start = max(0, min(count - len(kept), _room(spec, count, kept, engines, now)))
    fleet.awaits_room = len(kept) < count and not fleet.to_start

    overshoots = any(e.lasting_size < target <= e.size for e, target in fleet.staying.items())
    needed_while_growing = total if fleet.keeps_spare_ranks or overshoots else 0
    _retire(fleet, current[count:], needed_while_growing, "the deployment is shrinking")
    out_of_reach = sum(
        max(target - max(engine.size, spec.min_ranks), 0)
        for engine, target in fleet.staying.items()
        if target in fleet.unreachable_sizes
    )
    _retire(fleet, displaced, total - out_of_reach, "its node is going away")
    rollout_floor = _rollout_floor(world, spec, fleet, shares, now)
    _retire(fleet, outdated, rollout_floor, "the spec has changed")
    for engine in spoilt:
        floor = total if engine.revision == spec.revision else rollout_floor
        # On a full cluster its replacement needs its GPUs.
        _retire(fleet, [engine], 0 if _cluster_is_full(fleet, now) else floor, engine.failure or "")
    # Many small old engines can use up the surge without any of them being free to go.
    at_a_standstill = not (fleet.leaving or fleet.to_start) and all(
        engine.routable and engine.size >= target for engine, target in fleet.staying.items()
    )
    is_a_repair = any(engine.revision == spec.revision for engine in spoilt)
    may_start = spec.rollout.max_surge or fleet.capacity < total or is_a_repair
    if at_a_standstill and len(kept) < count and may_start:
        fleet.to_start = 1
    return fleet


def _worth(engine: Engine, share: int = 0) -> tuple[bool, bool, bool, bool, int, float, float]:
    """The least worthy go first: those that never became ready, then the least loaded."""
    assert engine.leader
    # A silent sidecar may be a busy one.
    load = engine.state.load.requests if engine.state else float("inf")
    scheduled = engine.leader.node is not None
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


def _retire(fleet: Fleet, unwanted: list[Engine], floor: int, why: str) -> None:
    for engine in unwanted:
        # One that has yet to enter the Service, or to return to it, replaces none that is in it.
        others = fleet.routable if engine.routable else fleet.counted
        if engine.works and sum(e.lasting_size for e in others if not e.unresponsive) < floor:
            fleet.standing_in.append(engine)
        else:
            fleet.leaving[engine] = why


def _room(spec: Spec, count: int, kept: list[Engine], engines: list[Engine], now: datetime) -> int:
    """An old engine counts against the surge for as long as it holds GPUs."""
    old = sum(
        engine.revision != spec.revision
        and any(not pod.ended and (pod.deadline or now) >= now for pod in engine.pods)
        for engine in engines
    )
    return count + spec.rollout.max_surge - len(kept) - old


def _rollout_floor(world: World, spec: Spec, fleet: Fleet, shares: list[int], now: datetime) -> int:
    """The fewest ranks that must serve during a rollout."""
    total, one_engine = sum(shares), max(shares, default=0)
    full = _cluster_is_full(fleet, now)
    if full:
        total = min(total, _ranks_that_fit(world, spec, now) or total)
        # An old engine can make room only as a whole, and may be larger than any new one.
        old = (each for each in engines_of(world.pods) if each.revision != spec.revision)
        one_engine = max(one_engine, min((each.size for each in old), default=0))
    if spec.rollout.max_unavailable is not None:
        return total - spec.rollout.max_unavailable * one_engine
    if total and (spec.rollout.max_surge == 0 or full):
        return max(total - one_engine, 1)
    return total


def _ranks_that_fit(world: World, spec: Spec, now: datetime) -> int | None:
    """On a full cluster. Unknown while a GPU may be on its way from one of our pods to the next."""
    verdicts = world.deployment.status.gpu_verdicts if world.deployment else []
    just_freed = any(now - each.time < 3 * SCHEDULING_PATIENCE for each in verdicts)
    return None if just_freed else sum(_usable(each, spec) for each in engines_of(world.pods))


def _usable(engine: Engine, spec: Spec) -> int:
    """An old engine will not grow into its pods, and one with too few pods will not start."""
    placed = sum(engine.revision.ranks_per_pod for pod in engine.pods if pod.node)
    if placed < engine.revision.min_ranks:
        return 0
    # While its sidecar is silent, its size is read from gates, which close as it leaves.
    size_is_known = engine.works and (engine.placement or not engine.leaving)
    return (
        min(placed, engine.size) if engine.revision != spec.revision and size_is_known else placed
    )


def _cluster_is_full(fleet: Fleet, now: datetime) -> bool:
    # Ending an old pod would not help one that is unschedulable for any other reason.
    return any(
        pod.trouble and pod.unschedulable and "Insufficient" in pod.trouble.message
        for engine in fleet.staying
        for pod in engine.pods
        if now - pod.created > SCHEDULING_PATIENCE
    )
