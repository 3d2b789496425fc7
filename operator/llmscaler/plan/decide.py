"""The planner's entry point."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from llmscaler.api.spec import Spec
from llmscaler.api.status import Status
from llmscaler.plan import leaks, teardown, upkeep
from llmscaler.plan.actions import (
    Action,
    ApplyBudget,
    ApplyService,
    CreateActivator,
    CreateFollower,
    CreateLeader,
    Plan,
    Wait,
    WriteStatus,
)
from llmscaler.plan.activation import activation
from llmscaler.plan.autoscaler import autoscale
from llmscaler.plan.budget import min_available
from llmscaler.plan.engine import engines_of
from llmscaler.plan.fates import Fate, Leave, Recruit, Stay, fates
from llmscaler.plan.fleet import arrange, leave_as_it_is
from llmscaler.plan.status import Outlook, status_of
from llmscaler.plan.world import Rejection, World

RETRY_REJECTED_AFTER = timedelta(seconds=10)
# So that a large scale-up does not keep drains and status waiting.
MAX_CREATIONS_PER_PLAN = 16


def decide(world: World, now: datetime) -> Plan:
    world = replace(
        world,
        pods=tuple(pod for pod in world.pods if not teardown.is_done_with(pod, now)),
        activators=tuple(pod for pod in world.activators if not teardown.is_done_with(pod, now)),
    )
    deployment = world.deployment
    spec = deployment.spec if deployment else None
    status = deployment.status if deployment else None

    engines = engines_of(pod for pod in world.pods if pod.owned)
    if spec and not spec.paused:
        fleet = arrange(world, spec, engines, now)
    else:
        fleet = leave_as_it_is(engines)
    activator = activation(world, fleet, now)
    ours = list(fates(fleet, now, activator.relief))
    orphans = list(fates(leave_as_it_is(engines_of(p for p in world.pods if not p.owned)), now))
    actions = [
        *_tend(world, ours, now, status=status),
        *_tend(world, activator.fates, now, upstreams=activator.upstreams),
        *_tend(world, orphans, now),
    ]
    waiting = any(isinstance(fate, Leave) for fate in [*ours, *activator.fates, *orphans])
    waiting |= any(map(upkeep.lacks_devices, world.pods))
    if deployment is None:
        return Plan(tuple(actions), waiting)

    scaling = autoscale(world, spec, deployment.status, now) if spec else None
    waits = {fate.pod.name: teardown.doing(fate) for fate in ours if isinstance(fate, Leave)}
    outlook = Outlook(fleet, activator, scaling, waits)
    new_status = status_of(world, deployment, outlook, now)
    if scaling and scaling.action:
        actions.insert(0, scaling.action)
    if new_status != status:
        actions.insert(0, WriteStatus(new_status))
    if spec:
        actions += _creations(world, spec, outlook, ours, now)
    actions += leaks.readings_due(world, now)
    ready = any(c.type == "Ready" and c.status == "True" for c in new_status.conditions)
    return Plan(tuple(actions), waiting or not ready or bool(scaling or world.leak_nodes))


def _tend(
    world: World,
    pod_fates: Iterable[Fate],
    now: datetime,
    status: Status | None = None,
    upstreams: list[str] | None = None,
) -> Iterator[Action]:
    """One write per pod at most: the next plan starts from what that write returned."""
    for fate in pod_fates:
        if isinstance(fate, Recruit):
            continue
        yield from upkeep.errands(fate.pod, now)
        step = upkeep.bookkeeping(fate.pod, world, upstreams) or (
            upkeep.stay(fate) if isinstance(fate, Stay) else teardown.leave(fate, status, now)
        )
        if step and not isinstance(step, Wait):
            yield step


def _creations(
    world: World, spec: Spec, outlook: Outlook, pod_fates: list[Fate], now: datetime
) -> list[Action]:
    actions: list[Action] = []
    if world.service_port != spec.service.port and _may_retry(world.service_rejection, now):
        actions.append(ApplyService(spec.service.port))
    budget = min_available(spec, outlook.fleet, now)
    if budget != world.min_available and _may_retry(world.budget_rejection, now):
        actions.append(ApplyBudget(budget))
    if _may_retry(world.pod_rejection, now) and not outlook.fleet.backing_off:
        actions += [CreateActivator()] * outlook.activation.create
        actions += [CreateFollower(fate.leader) for fate in pod_fates if isinstance(fate, Recruit)]
        actions += [CreateLeader()] * outlook.fleet.to_start
    return actions[:MAX_CREATIONS_PER_PLAN]


def _may_retry(rejection: Rejection | None, now: datetime) -> bool:
    return rejection is None or now - rejection.at >= RETRY_REJECTED_AFTER
