"""The planner's entry point."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime

from llmscaler.plan import disruption, routers
from llmscaler.plan.actions import Action, Plan, Record, SendIntent, Wait, WriteStatus
from llmscaler.plan.autoscaling import autoscaler
from llmscaler.plan.children import sync_children
from llmscaler.plan.gpu import leaks, rank_release
from llmscaler.plan.groups import gangs, health
from llmscaler.plan.groups.replica_plan import ReplicaPlan
from llmscaler.plan.groups.replicas import plan_replicas, plan_unowned
from llmscaler.plan.pods import sync, termination
from llmscaler.plan.pods.activator import plan_activator
from llmscaler.plan.pods.balancers import balancer_pods, plan_balancers
from llmscaler.plan.pods.desired import DesiredPod, Keep, Remove, plan_pods
from llmscaler.plan.pods.keys import expiries, keyring_of
from llmscaler.plan.pods.routing import Routing
from llmscaler.plan.status.build import Decisions, status_of
from llmscaler.state.group import Group, groups_of
from llmscaler.state.world import Pod, World


def decide(world: World, now: datetime) -> Plan:
    world, reset_to = autoscaler.with_size_kept(_annotated(world, now))
    deployment = world.deployment
    spec = deployment.spec if deployment else None
    status = deployment.status if deployment else None

    engines = groups_of(pod for pod in world.pods if pod.owned)
    plan = plan_replicas(world, engines, now)
    balancers = plan_balancers(world, plan, now)
    activator = plan_activator(world, plan, now, balancers.state)
    routing = Routing(world, plan, balancers.state == "There", keyring_of(world, now))
    activator.pods = _flag_stale_routes(activator.pods, world)
    fronts = _flag_stale_routes(balancer_pods(balancers, plan, activator, now), world)
    ours = _flag_stale_routes(
        _without_unresponsive(plan_pods(plan, now, activator.state), plan, world), world
    )
    orphans, orphaned_fronts = _unowned(world.pods, now), _unowned(world.balancers, now)
    others = [*activator.pods, *fronts, *orphans, *orphaned_fronts]
    waits = {
        desired.pod.name: termination.next_step(desired, recorded_in, now)
        for recorded_in, desired_pods in ((status, ours), (None, others))
        for desired in desired_pods
        if isinstance(desired, Remove)
    }

    def sync_engine(pod: Pod) -> Action | None:
        step = sync.sync_service(pod, behind_balancers=routing.is_behind_balancers(pod))
        return step or sync.sync_metadata(pod, world, routing.of_engine(pod))

    def sync_activator(pod: Pod) -> Action | None:
        return sync.sync_metadata(pod, world, routing.of_activator(pod))

    def sync_balancer(pod: Pod) -> Action | None:
        return sync.sync_metadata(pod, world, routing.of_balancer(pod))

    actions = [
        *_sync_pods(ours, sync_engine, waits, now, engines),
        *_sync_pods(activator.pods, sync_activator, waits, now),
        *_sync_pods([*fronts, *orphaned_fronts], sync_balancer, waits, now),
        *_sync_pods(orphans, sync_engine, waits, now),
        *routers.changes(world),
    ]
    deadlines = [wait.deadline for wait in waits.values() if wait.deadline and wait.deadline > now]
    waiting = bool(waits)
    waiting |= any(
        sync.lacks_devices(pod) or rank_release.is_unconfirmed(pod) for pod in world.pods
    )
    if deployment is None:
        return Plan(tuple(actions), waiting, min(deadlines, default=None))

    scaling = autoscaler.autoscale(world, spec, deployment.status, now) if spec else None
    removed = [each for each in (*ours, *fronts) if isinstance(each, Remove)]
    leaving = [termination.explanation(each, waits[each.pod.name]) for each in removed]
    leaving.sort(key=lambda each: each.pod)
    decisions = Decisions(plan, activator, balancers, routing, scaling, leaving)
    new_status = status_of(world, deployment, decisions, now)
    if scaling and scaling.action:
        actions.insert(0, scaling.action)
    elif spec and reset_to:
        actions.insert(0, autoscaler.restore(spec, reset_to, new_status, now))
    if new_status != status:
        actions.insert(0, WriteStatus(new_status))
    actions += sync_children(world, spec, decisions, ours, now)
    actions += leaks.readings_due(world, now)
    for engine in plan.kept:
        actions += rank_release.readings_due(engine, plan.staying.get(engine, 0), now)
    ready = any(c.type == "Ready" and c.status == "True" for c in new_status.conditions)
    deadlines += expiries(routing.keyring)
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
    def present(pods: Iterable[Pod]) -> tuple[Pod, ...]:
        return tuple(pod for pod in pods if not termination.is_done_with(pod, now))

    pods = tuple(routers.marked(world, health.timed_out(pod, now)) for pod in present(world.pods))
    return replace(
        world, pods=pods, activators=present(world.activators), balancers=present(world.balancers)
    )


def _unowned(pods: Iterable[Pod], now: datetime) -> list[DesiredPod]:
    groups = groups_of(pod for pod in pods if not pod.owned)
    return list(plan_pods(plan_unowned(groups), now)) if groups else []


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


def _sync_pods(
    desired_pods: Iterable[DesiredPod],
    sync_metadata: Callable[[Pod], Action | None],
    waits: Mapping[str, Wait],
    now: datetime,
    engines: Iterable[Group] = (),
) -> Iterator[Action]:
    """One write per pod at most: the next plan starts from what that write returned."""
    by_name = {engine.name: engine for engine in engines}
    for desired in desired_pods:
        if not isinstance(desired, Keep | Remove):
            continue
        yield from sync.reads_and_sends(desired.pod, now)
        if step := sync_metadata(desired.pod):
            yield step
        elif isinstance(desired, Remove):
            yield from termination.actions(desired, waits[desired.pod.name], now)
        elif step := _keep(desired, by_name.get(desired.pod.engine), now):
            yield step


def _keep(desired: Keep, engine: Group | None, now: datetime) -> Action | None:
    # The count of ranks goes first: once the next resize is asked for, a loss could go unseen.
    step = (engine and rank_release.record_ranks(engine, desired.pod, now)) or sync.keep(desired)
    if step or not engine:
        return step
    return gangs.start_step(engine, desired.pod) or disruption.protection(engine, desired.pod, now)
