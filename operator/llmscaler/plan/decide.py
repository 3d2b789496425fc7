"""The planner's entry point."""

from datetime import datetime, timedelta

from llmscaler.api.spec import Spec
from llmscaler.api.status import Status
from llmscaler.plan import teardown, upkeep
from llmscaler.plan.actions import (
    Action,
    ApplyService,
    CreateFollower,
    CreateLeader,
    Plan,
    Wait,
    WriteStatus,
)
from llmscaler.plan.engine import engines_of
from llmscaler.plan.fates import Fate, Leave, Recruit, Stay, fates
from llmscaler.plan.fleet import Fleet, arrange, leave_as_it_is
from llmscaler.plan.status import status_of
from llmscaler.plan.world import Rejection, World

RETRY_REJECTED_AFTER = timedelta(seconds=10)
# So that a large scale-up does not keep drains and status waiting.
MAX_CREATIONS_PER_PLAN = 16


def decide(world: World, now: datetime) -> Plan:
    deployment = world.deployment
    spec = deployment.spec if deployment else None
    status = deployment.status if deployment else None
    engines = engines_of(pod for pod in world.pods if pod.owned)
    if spec and not spec.paused:
        fleet = arrange(spec, engines, now, refused=world.pod_rejection is not None)
    else:
        fleet = leave_as_it_is(engines)
    orphans = leave_as_it_is(engines_of(pod for pod in world.pods if not pod.owned))
    our_fates = list(fates(fleet, now))

    actions, waits = _tend_pods(world, our_fates, status, now)
    orphan_actions, orphan_waits = _tend_pods(world, list(fates(orphans, now)), None, now)
    actions += orphan_actions
    if spec:
        actions += _creations(world, spec, fleet, our_fates, now)
    waiting = bool(waits or orphan_waits) or any(map(upkeep.lacks_devices, world.pods))
    if deployment:
        new_status = status_of(world, deployment, fleet, waits, now)
        if new_status != status:
            actions.insert(0, WriteStatus(new_status))
        waiting |= not any(c.type == "Ready" and c.status == "True" for c in new_status.conditions)
    return Plan(tuple(actions), waiting)


def _tend_pods(
    world: World, pod_fates: list[Fate], status: Status | None, now: datetime
) -> tuple[list[Action], dict[str, str]]:
    """One write per pod at most: the next plan starts from what that write returned."""
    actions: list[Action] = []
    waits: dict[str, str] = {}
    for fate in pod_fates:
        if isinstance(fate, Recruit):
            continue
        step = upkeep.stay(fate) if isinstance(fate, Stay) else teardown.leave(fate, status, now)
        if isinstance(fate, Leave):
            waits[fate.pod.name] = teardown.doing(fate)
        step = upkeep.bookkeeping(fate.pod, world.namespace) or step
        actions += upkeep.errands(fate.pod, now)
        if step and not isinstance(step, Wait):
            actions.append(step)
    return actions, waits


def _creations(
    world: World, spec: Spec, fleet: Fleet, pod_fates: list[Fate], now: datetime
) -> list[Action]:
    actions: list[Action] = []
    if world.service_port != spec.service.port and _may_retry(world.service_rejection, now):
        actions.append(ApplyService(spec.service.port))
    if _may_retry(world.pod_rejection, now):
        actions += [CreateFollower(fate.leader) for fate in pod_fates if isinstance(fate, Recruit)]
        actions += [CreateLeader()] * fleet.to_start
    return actions[:MAX_CREATIONS_PER_PLAN]


def _may_retry(rejection: Rejection | None, now: datetime) -> bool:
    return rejection is None or now - rejection.at >= RETRY_REJECTED_AFTER
