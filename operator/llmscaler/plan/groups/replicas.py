"""Which engines stay, which leave and how many start. This is scaling, rollout and repair."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from math import ceil

from llmscaler.api.spec import Revision, Spec
from llmscaler.api.status import FailedResize, RecentFailure, Status
from llmscaler.plan.groups import failed_resizes, health, sizing
from llmscaler.plan.groups.rollout import Rollout, last_served, rollout
from llmscaler.state.group import Group
from llmscaler.state.world import Problem, Rejection, World

# A pod is often unschedulable for a moment, while another gives its GPU back.
SCHEDULING_PATIENCE = timedelta(seconds=10)
# The kubelet's words for a pod that names a node with no room.
_NODE_IS_FULL = "Node didn't have enough resource"


@dataclass
class Supply:
    """New pods of one revision."""

    revision: Revision
    # The API server refuses them, as it does at a quota or in a namespace that is being deleted.
    rejection: Rejection | None
    # While set, none is made.
    back_off: Problem | None
    to_start: int = 0

    @property
    def trouble(self) -> Problem | None:
        return self.rejection.trouble if self.rejection else self.back_off


@dataclass
class Fleet:
    # The size that each is meant to have.
    staying: dict[Group, int] = field(default_factory=dict)
    # Unwanted, but serving until there is enough capacity without them.
    standing_in: list[Group] = field(default_factory=list)
    # With the reason.
    leaving: dict[Group, str] = field(default_factory=dict)
    # Of the last revision that served while it is needed, and then of the spec's.
    supplies: list[Supply] = field(default_factory=list)
    served: Revision | None = None
    rollout: Rollout | None = None
    # An engine is wanted, but old ones use up the surge.
    awaits_room: bool = False
    # The pods that the desired size takes.
    pods_wanted: int = 0
    # Recent ones, oldest first.
    failures: list[RecentFailure] = field(default_factory=list)
    failed_resizes: list[FailedResize] = field(default_factory=list)

    @property
    def to_start(self) -> int:
        return sum(supply.to_start for supply in self.supplies)

    @property
    def is_starting(self) -> bool:
        return any(supply.to_start and not supply.trouble for supply in self.supplies)

    @property
    def capacity_is_coming(self) -> bool:
        refused = [supply.revision for supply in self.supplies if supply.rejection]
        return self.is_starting or any(
            not engine.troubled and not (engine.revision in refused and engine.room < target)
            for engine, target in self.staying.items()
            if not engine.routable or engine.size < target
        )

    @property
    def keeps_spare_ranks(self) -> bool:
        """Giving them up early would help only an engine that finds no room."""
        if any((self.awaits_room or s.to_start) and not s.rejection for s in self.supplies):
            return True
        return self.capacity_is_coming or any(
            engine.troubled and not any(pod.unschedulable for pod in engine.pods)
            for engine, target in self.staying.items()
            if not engine.routable or engine.size < target
        )

    @property
    def kept(self) -> list[Group]:
        return [*self.staying, *self.standing_in]

    @property
    def routable(self) -> list[Group]:
        return [engine for engine in self.kept if engine.routable]

    @property
    def counted(self) -> list[Group]:
        return [*(engine for engine in self.staying if engine.routable), *self.standing_in]

    @property
    def capacity(self) -> int:
        return sum(engine.size for engine in self.counted)

    def staying_of(self, revision: Revision) -> dict[Group, int]:
        return {engine: n for engine, n in self.staying.items() if engine.revision == revision}

    def lacks_pods(self, supply: Supply) -> bool:
        staying = self.staying_of(supply.revision)
        return supply.to_start > 0 or any(engine.room < n for engine, n in staying.items())

    def unreachable_sizes(self, engine: Group) -> dict[int, FailedResize]:
        """Those that it is not asked for again, each with its last failure."""
        return failed_resizes.given_up(self.failed_resizes, engine.revision)

    def attainable_size(self, engine: Group) -> int:
        if (target := self.staying[engine]) in self.unreachable_sizes(engine):
            return max(engine.size, engine.revision.min_ranks)
        return target


def leave_as_it_is(engines: list[Group]) -> Fleet:
    """For engines with no deployment: finish only what cannot be undone."""
    leaving = {engine: engine.doom for engine in engines if engine.doom}
    return Fleet(leaving=leaving, standing_in=[each for each in engines if each not in leaving])


def paused_size(status: Status) -> int:
    if status.paused_replicas is not None:
        return status.paused_replicas
    # Paused under an older release, whose desiredReplicas went on following the spec.
    if any(condition.reason == "Paused" for condition in status.conditions):
        return min(status.replicas, status.desired_replicas)
    return status.desired_replicas


def repair_only(world: World, engines: list[Group], now: datetime) -> Fleet:
    """For a deployment that is paused or unreadable: replace what is lost, and nothing else."""
    assert world.deployment
    status = world.deployment.status
    fleet = Fleet(
        served=last_served(world, world.deployment.spec, engines),
        failed_resizes=status.failed_resizes or [],
    )
    lost = _lost(engines, now)
    if fleet.served:
        lost |= _in_the_way(world, fleet.served, [e for e in engines if e not in lost], now)
    fleet.failures = health.recent(world, lost, now)
    fleet.leaving = {engine: cause or engine.doom or "" for engine, cause in lost.items()}
    for engine in (each for each in engines if each not in lost):
        if engine.displaced and not engine.works:
            fleet.leaving[engine] = "its node is going away"
        else:
            fleet.standing_in.append(engine)
    if served := fleet.served:
        size = paused_size(status)
        fleet.pods_wanted = served.pods_for(size)
        fleet.failed_resizes = failed_resizes.remembered(world, served, size, engines, now)
        ours = [e for e in fleet.standing_in if e.revision == served and not e.resize_failed]
        others = (e for e in fleet.standing_in if e not in ours and (e.works or not e.troubled))
        _restore(
            fleet, _supply(world, fleet, served, now), size - sum(e.size for e in others), ours
        )
    return fleet


def arrange(world: World, spec: Spec, engines: list[Group], now: datetime) -> Fleet:
    fleet = Fleet(served=last_served(world, spec, engines))
    fallback = fleet.served if fleet.served != spec.revision else None
    for revision in filter(None, (fallback, spec.revision)):
        fleet.failed_resizes += failed_resizes.remembered(
            world, revision, spec.replicas, engines, now
        )
    lost = _lost(engines, now)
    if fallback:
        lost |= _in_the_way(world, fallback, [e for e in engines if e not in lost], now)
    fleet.leaving = {engine: engine.doom or cause or "" for engine, cause in lost.items()}
    # They can never be resized again, so they take no part in the sharing out below.
    unresizable = [e for e in engines if e.resize_failed and e not in lost]
    unreachable = failed_resizes.given_up(fleet.failed_resizes, spec.revision)
    stuck = failed_resizes.to_keep(unresizable, spec, unreachable)
    spoilt = [engine for engine in unresizable if engine not in stuck]
    fleet.failures = health.recent(world, lost | {each: each.failure for each in spoilt}, now)
    supply = _supply(world, fleet, spec.revision, now)
    fleet.supplies.append(supply)

    sound = (engine for engine in engines if engine not in lost and not engine.resize_failed)
    keepable = sorted(sound, key=_worth, reverse=True)
    outdated = sorted(
        (engine for engine in keepable if engine.revision != spec.revision),
        key=lambda engine: engine.displaced,
    )
    # With no surge, one that works stays until it is evicted.
    displaced = [
        engine
        for engine in keepable
        if engine.displaced
        and engine not in outdated
        and (spec.rollout.max_surge or not engine.works)
    ]
    current = [engine for engine in keepable if engine not in outdated + displaced]

    total = sizing.reachable(spec, spec.replicas)
    to_share = total - sum(stuck.values())
    # What is left beside them is not rounded up to a further engine.
    while sizing.reachable(spec, to_share) > to_share:
        to_share -= 1
    kept, missing = _share_out(spec, to_share, current)
    fleet.staying = kept | stuck
    shares = [*fleet.staying.values(), *missing]
    fleet.pods_wanted = sum(map(spec.pods_for, shares))

    overshoots = any(e.lasting_size < target <= e.size for e, target in fleet.staying.items())
    needed_while_growing = total if fleet.keeps_spare_ranks or overshoots else 0
    surplus = sorted((e for e in current if e not in kept), key=_worth, reverse=True)
    _retire(fleet, surplus, needed_while_growing, "the deployment is shrinking")
    out_of_reach = sum(max(n - fleet.attainable_size(e), 0) for e, n in fleet.staying.items())
    _retire(fleet, displaced, total - out_of_reach, "its node is going away")

    has_old = any(engine.revision != spec.revision for engine in engines)
    # With nothing to replace, as on waking, the new revision gets the first try.
    fallback = fallback if has_old or _is_failing(fleet, supply, now) else None
    if has_old or fallback or spoilt:
        finds_room = not _lacks_room(fleet, supply, wants_engines=bool(missing))
        fleet.rollout = rollout(
            world, spec, engines, shares, finds_room=finds_room, has_served=not fallback, now=now
        )
        _roll(fleet, fleet.rollout, spec, outdated, spoilt)
    if fallback and fleet.rollout:
        ours = [e for e in outdated if e.revision == fallback and not e.displaced]
        others = (e for e in outdated if e in fleet.standing_in and not (e in ours or e.displaced))
        size = fleet.rollout.repair_size - sum(engine.size for engine in others)
        ours = [engine for engine in ours if engine in fleet.standing_in or not engine.works]
        _restore(fleet, _supply(world, fleet, fallback, now), size, ours)
    if missing:
        supply.to_start = min(len(missing), _room(fleet, spec, len(missing), displaced, now))
        fleet.awaits_room = not supply.to_start
    if fleet.awaits_room and _is_at_a_standstill(fleet, spec, spoilt):
        supply.to_start = 1
    return fleet


def _lost(engines: list[Group], now: datetime) -> dict[Group, str | None]:
    """Those that cannot be kept, each with its failure if it has one."""
    doomed = {engine: engine.failure for engine in engines if engine.doom}
    return doomed | health.given_up(engines, now)


def _supply(world: World, fleet: Fleet, revision: Revision, now: datetime) -> Supply:
    back_off = health.back_off(fleet.failures, revision, now)
    return Supply(revision, world.pod_rejection(revision), back_off)


def _share_out(
    revision: Revision, total: int, engines: list[Group]
) -> tuple[dict[Group, int], list[int]]:
    """The engines to keep with their sizes, and the sizes of those that are missing."""
    # One that has found no room is kept only if the others cannot take its ranks.
    running = sum(not (engine.leaving or engine.pods[0].unschedulable) for engine in engines)
    count = sizing.engine_count(revision, total, running)
    best = sorted(engines, key=lambda e: _worth(e, ceil(total / max(count, 1))), reverse=True)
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


def _worth(engine: Group, share: int = 0) -> tuple[bool, bool, bool, bool, int, float, float]:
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


def _retire(fleet: Fleet, unwanted: list[Group], floor: int, why: str) -> None:
    for engine in unwanted:
        # One that has yet to enter the Service, or to return to it, replaces none that is in it.
        others = fleet.routable if engine.routable else fleet.counted
        if engine.works and sum(e.lasting_size for e in others if not e.unresponsive) < floor:
            fleet.standing_in.append(engine)
        else:
            fleet.leaving[engine] = why


def _roll(
    fleet: Fleet, limits: Rollout, spec: Spec, outdated: list[Group], spoilt: list[Group]
) -> None:
    _retire(fleet, outdated, limits.floor, "the spec has changed")
    # On a full cluster, the replacement of one whose resize failed needs its GPUs.
    repair_floor = 0 if limits.timed_out else sizing.reachable(spec, spec.replicas)
    for engine in spoilt:
        floor = repair_floor if engine.revision == spec.revision else limits.floor
        _retire(fleet, [engine], floor, engine.failure or "")


def _restore(fleet: Fleet, supply: Supply, size: int, engines: list[Group]) -> None:
    """Brings these engines, of the last revision that served, up to `size`. It shrinks none."""
    if sum(engine.size for engine in engines if engine.routable) >= size:
        return
    kept, missing = _share_out(supply.revision, sizing.reachable(supply.revision, size), engines)
    for engine, share in kept.items():
        fleet.leaving.pop(engine, None)
        fleet.staying[engine] = max(share, engine.size)
    fleet.standing_in = [engine for engine in fleet.standing_in if engine not in kept]
    supply.to_start = len(missing)
    fleet.supplies.insert(0, supply)


def _in_the_way(
    world: World, fallback: Revision, engines: list[Group], now: datetime
) -> dict[Group, str | None]:
    """New engines that cannot start, while a repair finds no room."""
    rejection = world.pod_rejection(fallback)
    is_over_quota = rejection and rejection.trouble.is_lack_of_room and rejection.is_recent(now)
    waits = is_over_quota or any(
        pod.unschedulable and not pod.leaving and now - pod.created > SCHEDULING_PATIENCE
        for engine in engines
        if engine.revision == fallback
        for pod in engine.pods
    )
    return {
        engine: f"it makes way for the last revision that served: {cause}"
        for engine in engines
        if waits and engine.revision != fallback and engine.pods[0].node
        if (cause := next(_start_failures(engine, now), None))
    }


def _start_failures(engine: Group, now: datetime) -> Iterator[str]:
    for pod in () if engine.works else engine.pods:
        if pod.trouble and not pod.unschedulable:
            yield pod.trouble.message
        timeout = pod.settings.health.startup_timeout_seconds
        if now - pod.created > timedelta(seconds=timeout):
            yield f"it is not serving after {timeout} s"


def _is_failing(fleet: Fleet, supply: Supply, now: datetime) -> bool:
    if supply.rejection or health.of_revision(fleet.failures, supply.revision):
        return True
    return any(engine.troubled or any(_start_failures(engine, now)) for engine in fleet.staying)


def _lacks_room(fleet: Fleet, supply: Supply, *, wants_engines: bool) -> bool:
    pods = [pod for engine in fleet.staying for pod in engine.pods]
    if any(pod.unschedulable for pod in pods):
        return True
    last = health.of_revision(fleet.failures, supply.revision)[-1:]
    if last and _NODE_IS_FULL in last[0].message and (wants_engines or not all(p.ip for p in pods)):
        return True
    over_quota = supply.rejection is not None and supply.rejection.trouble.is_lack_of_room
    return over_quota and (wants_engines or fleet.lacks_pods(supply))


def _room(fleet: Fleet, spec: Spec, missing: int, displaced: list[Group], now: datetime) -> int:
    """How many engines may start. One that is replaced counts for as long as it holds GPUs."""
    surge = spec.rollout.max_surge
    is_repairing = len(fleet.supplies) > 1
    old = [
        engine for engine in fleet.kept if engine.revision != spec.revision or engine in displaced
    ]
    draining = [
        engine
        for engine in fleet.leaving
        if (engine.revision != spec.revision or engine.displaced or is_repairing)
        and any(not pod.ended and (pod.deadline or now) >= now for pod in engine.pods)
    ]
    most_retired = surge
    if any(engine.revision != spec.revision for engine in draining):
        most_retired += spec.rollout.max_unavailable or int(not surge)
    # Any more than that were lost, and their replacements do not wait.
    return max(missing + surge - len(old) - fleet.to_start - min(len(draining), most_retired), 0)


def _is_at_a_standstill(fleet: Fleet, spec: Spec, spoilt: list[Group]) -> bool:
    """Many small old engines can use up the surge without any of them being free to go."""
    current = fleet.staying_of(spec.revision)
    if fleet.leaving or not all(e.routable and e.size >= n for e, n in current.items()):
        return False
    is_short = fleet.capacity < sizing.reachable(spec, spec.replicas)
    is_a_repair = any(engine.revision == spec.revision for engine in spoilt)
    return bool(
        spec.rollout.max_surge or is_a_repair or (is_short and not fleet.capacity_is_coming)
    )
