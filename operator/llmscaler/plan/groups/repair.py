"""Repair: failed engines go, and until a new spec has served, the last that did replaces them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from llmscaler.api.spec import Revision, Spec
from llmscaler.plan.groups import failed_resizes, gangs, health, scale, sizing
from llmscaler.plan.groups.replica_plan import NewPods, ReplicaPlan
from llmscaler.state.group import Group
from llmscaler.state.world import Pod, World

# A pod is often unschedulable for a moment, while another gives its GPU back.
SCHEDULING_GRACE = timedelta(seconds=10)


def finds_no_room(pod: Pod, now: datetime) -> bool:
    return pod.unschedulable and now - pod.created >= SCHEDULING_GRACE


def remove_failed(world: World, spec: Spec, engines: list[Group], now: datetime) -> ReplicaPlan:
    served = _last_served(world, engines)
    fallback = served if served != spec.revision else None
    resizes = tuple(
        each
        for revision in filter(None, (fallback, spec.revision))
        for each in failed_resizes.remembered(world, revision, spec.replicas, engines, now)
    )
    parts = gangs.given_up(world, engines, now)
    lost = _lost(world, engines, parts, fallback, now)
    unresizable = [e for e in engines if e.resize_failed and e not in lost]
    stuck = failed_resizes.to_keep(
        unresizable, spec, failed_resizes.given_up(resizes, spec.revision)
    )
    to_replace = {engine: engine.failure for engine in unresizable if engine not in stuck}
    healthy = (engine for engine in engines if engine not in lost and not engine.resize_failed)
    plan = ReplicaPlan(
        healthy=tuple(sorted(healthy, key=scale.keep_priority, reverse=True)),
        resize_failed=tuple(to_replace),
        staying=stuck,
        leaving=_reasons(lost) | parts,
        served=served,
        failures=health.recent(world, lost | to_replace, now),
        failed_resizes=resizes,
        failed_placements=gangs.failures(world, engines, parts, now),
    )
    return replace(plan, new_pods=(_new_pods(world, plan, spec.revision, now),))


def fallback_of(
    plan: ReplicaPlan, world: World, spec: Spec, engines: list[Group], now: datetime
) -> Revision | None:
    """With nothing to replace, as on waking, the new revision gets the first try."""
    if plan.served == spec.revision:
        return None
    is_needed = (
        any(engine.revision != spec.revision for engine in engines)
        # All of them may have been lost since the last plan.
        or (spec.replicas and world.deployment and world.deployment.status.rollout)
        or plan.new_pods[-1].rejection
        or health.of_revision(plan.failures, spec.revision)
        or gangs.last_failure(plan.failed_placements, spec.revision)
        or any(engine.has_problem or any(_start_failures(engine, now)) for engine in plan.staying)
    )
    return plan.served if is_needed else None


def during_rollout(
    plan: ReplicaPlan, world: World, spec: Spec, fallback: Revision, now: datetime
) -> ReplicaPlan:
    assert plan.rollout
    ours = [e for e in plan.healthy if e.revision == fallback and not e.displaced]
    # The new revision has the surge, so one on a departing node stays until it is evicted.
    others = (
        engine
        for engine in plan.kept_for_capacity
        if engine in plan.healthy and engine not in ours and engine.revision != spec.revision
    )
    size = plan.rollout.repair_size - sum(engine.size for engine in others)
    ours = [engine for engine in ours if engine in plan.kept_for_capacity or not engine.works]
    most = len(plan.staying) + len(plan.missing) + spec.rollout.max_surge
    plan = _restore(plan, _new_pods(world, plan, fallback, now), size, ours)
    # More than that were started before a repair was needed, as on waking.
    new = sorted(plan.staying_of(spec.revision), key=scale.keep_priority)
    # One goes on trying. With no surge, it may not start beside a repair that is starting.
    repairs = [e for e in plan.staying_of(fallback) if not (e.routable or e.has_problem)]
    both_start = repairs and all(engine.has_room for engine in (*repairs, *new))
    trying = 0 if both_start and not spec.rollout.max_surge else 1
    excess = min(len(plan.kept) + plan.to_start - most, len(new) - trying)
    in_excess = [engine for engine in new[: max(excess, 0)] if not engine.works]
    plan = replace(plan, staying={e: n for e, n in plan.staying.items() if e not in in_excess})
    return plan.retiring(in_excess, 0, "it makes way for the last revision that served")


def while_paused(world: World, size: int, engines: list[Group], now: datetime) -> ReplicaPlan:
    """Also for a spec that cannot be read: replace what is lost, and do nothing else."""
    assert world.deployment
    served = _last_served(world, engines)
    parts = gangs.given_up(world, engines, now)
    lost = _lost(world, engines, parts, served, now)
    stranded = [e for e in engines if e not in lost and e.displaced and not e.works]
    leaving = _reasons(lost) | parts | dict.fromkeys(stranded, "its node is going away")
    plan = ReplicaPlan(
        kept_for_capacity=tuple(engine for engine in engines if engine not in leaving),
        leaving=leaving,
        served=served,
        failures=health.recent(world, lost, now),
        failed_resizes=tuple(world.deployment.status.failed_resizes or ()),
        failed_placements=gangs.failures(world, engines, parts, now),
    )
    if served is None:
        return plan
    resizes = tuple(failed_resizes.remembered(world, served, size, engines, now))
    plan = replace(plan, pods_wanted=served.pods_for(size), failed_resizes=resizes)
    ours = [e for e in plan.kept_for_capacity if e.revision == served and not e.resize_failed]
    # One of another revision is given no more pods, so it counts only if it can start as it is.
    others = (
        engine
        for engine in plan.kept_for_capacity
        if engine not in ours and (engine.works or (engine.has_room and not engine.has_problem))
    )
    size -= sum(engine.size for engine in others)
    return _restore(plan, _new_pods(world, plan, served, now), size, ours)


def _last_served(world: World, engines: list[Group]) -> Revision | None:
    spec = world.deployment.spec if world.deployment else None
    # Whether or not a router has it yet.
    serving = [engine.revision for engine in engines if engine.in_service]
    if spec and spec.revision in serving:
        return spec.revision
    # None is stored yet just after an upgrade.
    return world.served or next(reversed(serving), None)


def _lost(
    world: World,
    engines: list[Group],
    parts: Iterable[Group],
    fallback: Revision | None,
    now: datetime,
) -> dict[Group, str | None]:
    """Those that cannot be kept, each with its failure if it has one."""
    lost = {engine: engine.failure for engine in engines if engine.fatal_reason}
    lost |= dict.fromkeys(parts)
    lost |= health.given_up(engines, now)
    others = [engine for engine in engines if engine not in lost]
    return lost | _in_the_way(world, fallback, others, now) if fallback else lost


def _reasons(lost: Mapping[Group, str | None]) -> dict[Group, str]:
    return {engine: engine.fatal_reason or cause or "" for engine, cause in lost.items()}


def _new_pods(world: World, plan: ReplicaPlan, revision: Revision, now: datetime) -> NewPods:
    back_off = health.back_off(plan.failures, revision, now)
    return NewPods(revision, world.pod_rejection(revision), back_off)


def _restore(plan: ReplicaPlan, batch: NewPods, size: int, engines: list[Group]) -> ReplicaPlan:
    """Brings these engines, of the last revision that served, up to `size`. It shrinks none."""
    if sum(engine.size for engine in engines if engine.routable) >= size:
        return plan
    revision = batch.revision
    kept, missing = scale.share_out(revision, sizing.reachable(revision, size), engines)
    return replace(
        plan,
        staying={**plan.staying, **{e: max(share, e.size) for e, share in kept.items()}},
        kept_for_capacity=tuple(engine for engine in plan.kept_for_capacity if engine not in kept),
        leaving={engine: why for engine, why in plan.leaving.items() if engine not in kept},
        new_pods=(replace(batch, to_start=len(missing)), *plan.new_pods),
    )


def _in_the_way(
    world: World, fallback: Revision, engines: list[Group], now: datetime
) -> dict[Group, str | None]:
    """New engines that cannot start, while a repair finds no room."""
    rejection = world.pod_rejection(fallback)
    is_over_quota = rejection and rejection.problem.is_lack_of_room and rejection.is_recent(now)
    waits = is_over_quota or any(
        finds_no_room(pod, now) and not pod.leaving
        for engine in engines
        if engine.revision == fallback
        for pod in engine.pods
    )
    return {
        engine: f"it makes way for the last revision that served: {cause}"
        for engine in engines
        # One that has no node still uses up quota.
        if waits and engine.revision != fallback and (engine.pods[0].node or is_over_quota)
        if (cause := next(_start_failures(engine, now), None))
    }


def _start_failures(engine: Group, now: datetime) -> Iterator[str]:
    for pod in () if engine.works else engine.pods:
        if finds_no_room(pod, now) and not engine.has_room:
            yield "too few of its pods have room"
        if pod.problem and not pod.unschedulable:
            yield pod.problem.message
        timeout = pod.settings.health.startup_timeout_seconds
        if now - pod.created > timedelta(seconds=timeout):
            yield f"it is not serving after {timeout} s"
