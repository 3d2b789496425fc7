"""The planner's entry point."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime

from llmscaler.plan import disruption, routers
from llmscaler.plan.actions import Action, Plan, Record, SendIntent, Wait, WriteStatus
from llmscaler.plan.autoscaling.autoscaler import autoscale
from llmscaler.plan.children import belongings
from llmscaler.plan.gpu import leaks, rank_release
from llmscaler.plan.groups import health
from llmscaler.plan.groups.replica_plan import Fleet
from llmscaler.plan.groups.replicas import plan_replicas, plan_unowned
from llmscaler.plan.pods import sync, termination
from llmscaler.plan.pods.activator import activation
from llmscaler.plan.pods.desired import Fate, Leave, Stay, fates
from llmscaler.plan.status.build import Decisions, status_of
from llmscaler.state.group import Group, groups_of
from llmscaler.state.world import Pod, World


def decide(world: World, now: datetime) -> Plan:
    world = _what_matters(world, now)
    deployment = world.deployment
    spec = deployment.spec if deployment else None
    status = deployment.status if deployment else None

    engines = groups_of(pod for pod in world.pods if pod.owned)
    fleet = plan_replicas(world, engines, now)
    activator = activation(world, fleet, now)
    activator.fates = _wary(activator.fates, world)
    ours = _wary(_without_paused(fates(fleet, now, activator.relief), fleet, world), world)
    orphans = list(fates(plan_unowned(groups_of(p for p in world.pods if not p.owned)), now))
    waits = {
        fate.pod.name: termination.next_step(fate, recorded_in, now)
        for recorded_in, pod_fates in ((status, ours), (None, [*activator.fates, *orphans]))
        for fate in pod_fates
        if isinstance(fate, Leave)
    }
    actions = [
        *_tend(world, ours, waits, now, lambda pod: _peers(pod, activator.upstreams), engines),
        *_tend(world, activator.fates, waits, now, lambda _: activator.upstreams),
        *_tend(world, orphans, waits, now, lambda _: None),
        *routers.changes(world),
    ]
    deadlines = [wait.deadline for wait in waits.values() if wait.deadline and wait.deadline > now]
    waiting = bool(waits)
    waiting |= any(
        sync.lacks_devices(pod) or rank_release.is_unconfirmed(pod) for pod in world.pods
    )
    if deployment is None:
        return Plan(tuple(actions), waiting, min(deadlines, default=None))

    scaling = autoscale(world, spec, deployment.status, now) if spec else None
    leaving = [
        termination.explanation(f.pod, waits[f.pod.name]) for f in ours if isinstance(f, Leave)
    ]
    outlook = Decisions(fleet, activator, scaling, sorted(leaving, key=lambda each: each.pod))
    new_status = status_of(world, deployment, outlook, now)
    if scaling and scaling.action:
        actions.insert(0, scaling.action)
    if new_status != status:
        actions.insert(0, WriteStatus(new_status))
    actions += belongings(world, spec, outlook, ours, now)
    actions += leaks.readings_due(world, now)
    for engine in fleet.kept:
        actions += rank_release.readings_due(engine, fleet.staying.get(engine, 0), now)
    ready = any(c.type == "Ready" and c.status == "True" for c in new_status.conditions)
    waiting |= not ready or bool(world.leak_nodes) or bool(scaling and scaling.lacks_data)
    deadlines += [scaling.due] if scaling and scaling.due else []
    return Plan(tuple(_unless_withdrawn(actions)), waiting, min(deadlines, default=None))


def _unless_withdrawn(actions: list[Action]) -> list[Action]:
    """A size that this very plan takes back is not sent: the call could not be undone."""
    withdrawn = {
        each.pod.name
        for each in actions
        if isinstance(each, Record) and each.progress.intent.ranks != each.pod.progress.intent.ranks
    }
    return [a for a in actions if not (isinstance(a, SendIntent) and a.pod.name in withdrawn)]


def _what_matters(world: World, now: datetime) -> World:
    def present(pods: Iterable[Pod]) -> list[Pod]:
        return [pod for pod in pods if not termination.is_done_with(pod, now)]

    pods = tuple(routers.marked(world, health.timed_out(pod, now)) for pod in present(world.pods))
    return replace(world, pods=pods, activators=tuple(present(world.activators)))


def _without_paused(pod_fates: Iterable[Fate], fleet: Fleet, world: World) -> Iterator[Fate]:
    paused = health.out_of_rotation(world, fleet.kept)
    for fate in pod_fates:
        yield (
            replace(fate, serves=False)
            if isinstance(fate, Stay) and fate.pod.name in paused
            else fate
        )


def _wary(pod_fates: Iterable[Fate], world: World) -> list[Fate]:
    def was_in_the_service(pod: Pod) -> bool:
        return pod.leads and pod.gate is not None and not pod.going

    return [
        replace(fate, may_be_routed=True)
        if world.routes_may_be_stale and isinstance(fate, Leave) and was_in_the_service(fate.pod)
        else fate
        for fate in pod_fates
    ]


def _peers(pod: Pod, serving: list[str]) -> list[str] | None:
    """Where an elastic engine sends new requests while it is paused."""
    if not (pod.leads and pod.revision.elastic):
        return None
    return [ip for ip in serving if ip != pod.ip] or None


def _tend(
    world: World,
    pod_fates: Iterable[Fate],
    waits: Mapping[str, Wait],
    now: datetime,
    upstreams: Callable[[Pod], list[str] | None],
    engines: Iterable[Group] = (),
) -> Iterator[Action]:
    """One write per pod at most: the next plan starts from what that write returned."""
    by_name = {engine.name: engine for engine in engines}
    for fate in pod_fates:
        if not isinstance(fate, Stay | Leave):
            continue
        yield from sync.errands(fate.pod, now)
        if step := sync.bookkeeping(fate.pod, world, upstreams(fate.pod)):
            yield step
        elif isinstance(fate, Leave):
            yield from termination.actions(fate.pod, waits[fate.pod.name], now)
        elif step := _stay(fate, by_name.get(fate.pod.engine), now):
            yield step


def _stay(fate: Stay, engine: Group | None, now: datetime) -> Action | None:
    # The count of ranks goes first: once the next resize is asked for, a loss could go unseen.
    step = (engine and rank_release.bookkeeping(engine, fate.pod, now)) or sync.stay(fate)
    return step or (disruption.protection(engine, fate.pod, now) if engine else None)
