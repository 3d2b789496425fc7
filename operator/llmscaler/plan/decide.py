"""The planner's entry point."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime

from llmscaler.plan import disruption, routers
from llmscaler.plan.actions import Action, Plan, Record, SendIntent, Wait, WriteStatus
from llmscaler.plan.autoscaling.autoscaler import autoscale
from llmscaler.plan.children import sync_children
from llmscaler.plan.gpu import leaks, rank_release
from llmscaler.plan.groups import health
from llmscaler.plan.groups.replica_plan import ReplicaPlan
from llmscaler.plan.groups.replicas import plan_replicas, plan_unowned
from llmscaler.plan.pods import sync, termination
from llmscaler.plan.pods.activator import plan_activator
from llmscaler.plan.pods.desired import DesiredPod, Keep, Remove, plan_pods
from llmscaler.plan.status.build import Decisions, status_of
from llmscaler.state.group import Group, groups_of
from llmscaler.state.world import Pod, World


def decide(world: World, now: datetime) -> Plan:
    world = _annotated(world, now)
    deployment = world.deployment
    spec = deployment.spec if deployment else None
    status = deployment.status if deployment else None

    engines = groups_of(pod for pod in world.pods if pod.owned)
    plan = plan_replicas(world, engines, now)
    activator = plan_activator(world, plan, now)
    activator.pods = _flag_stale_routes(activator.pods, world)
    ours = _flag_stale_routes(
        _without_unresponsive(plan_pods(plan, now, activator.state), plan, world), world
    )
    orphans = list(plan_pods(plan_unowned(groups_of(p for p in world.pods if not p.owned)), now))
    waits = {
        desired.pod.name: termination.next_step(desired, recorded_in, now)
        for recorded_in, desired_pods in ((status, ours), (None, [*activator.pods, *orphans]))
        for desired in desired_pods
        if isinstance(desired, Remove)
    }
    actions = [
        *_sync_pods(world, ours, waits, now, lambda pod: _peers(pod, activator.upstreams), engines),
        *_sync_pods(world, activator.pods, waits, now, lambda _: activator.upstreams),
        *_sync_pods(world, orphans, waits, now, lambda _: None),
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
    leaving = [termination.explanation(d, waits[d.pod.name]) for d in ours if isinstance(d, Remove)]
    decisions = Decisions(plan, activator, scaling, sorted(leaving, key=lambda each: each.pod))
    new_status = status_of(world, deployment, decisions, now)
    if scaling and scaling.action:
        actions.insert(0, scaling.action)
    if new_status != status:
        actions.insert(0, WriteStatus(new_status))
    actions += sync_children(world, spec, decisions, ours, now)
    actions += leaks.readings_due(world, now)
    for engine in plan.kept:
        actions += rank_release.readings_due(engine, plan.staying.get(engine, 0), now)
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


def _annotated(world: World, now: datetime) -> World:
    def present(pods: Iterable[Pod]) -> list[Pod]:
        return [pod for pod in pods if not termination.is_done_with(pod, now)]

    pods = tuple(routers.marked(world, health.timed_out(pod, now)) for pod in present(world.pods))
    return replace(world, pods=pods, activators=tuple(present(world.activators)))


def _without_unresponsive(
    desired_pods: Iterable[DesiredPod], plan: ReplicaPlan, world: World
) -> Iterator[DesiredPod]:
    unresponsive = health.out_of_rotation(world, plan.kept)
    for desired in desired_pods:
        yield (
            replace(desired, serves=False)
            if isinstance(desired, Keep) and desired.pod.name in unresponsive
            else desired
        )


def _flag_stale_routes(desired_pods: Iterable[DesiredPod], world: World) -> list[DesiredPod]:
    def was_in_the_service(pod: Pod) -> bool:
        return pod.leads and pod.gate is not None and not pod.terminating

    return [
        replace(desired, may_be_routed=True)
        if world.routes_may_be_stale
        and isinstance(desired, Remove)
        and was_in_the_service(desired.pod)
        else desired
        for desired in desired_pods
    ]


def _peers(pod: Pod, serving: list[str]) -> list[str] | None:
    """Where an elastic engine sends new requests while it is paused."""
    if not (pod.leads and pod.revision.elastic):
        return None
    return [ip for ip in serving if ip != pod.ip] or None


def _sync_pods(
    world: World,
    desired_pods: Iterable[DesiredPod],
    waits: Mapping[str, Wait],
    now: datetime,
    upstreams: Callable[[Pod], list[str] | None],
    engines: Iterable[Group] = (),
) -> Iterator[Action]:
    """One write per pod at most: the next plan starts from what that write returned."""
    by_name = {engine.name: engine for engine in engines}
    for desired in desired_pods:
        if not isinstance(desired, Keep | Remove):
            continue
        yield from sync.reads_and_sends(desired.pod, now)
        if step := sync.sync_metadata(desired.pod, world, upstreams(desired.pod)):
            yield step
        elif isinstance(desired, Remove):
            yield from termination.actions(desired, waits[desired.pod.name], now)
        elif step := _keep(desired, by_name.get(desired.pod.engine), now):
            yield step


def _keep(desired: Keep, engine: Group | None, now: datetime) -> Action | None:
    # The count of ranks goes first: once the next resize is asked for, a loss could go unseen.
    step = (engine and rank_release.record_ranks(engine, desired.pod, now)) or sync.keep(desired)
    return step or (disruption.protection(engine, desired.pod, now) if engine else None)
