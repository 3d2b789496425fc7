"""The objects that a deployment lacks, or no longer wants."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from llmscaler.api.spec import Spec
from llmscaler.plan import actions as do
from llmscaler.plan.budget import min_available
from llmscaler.plan.fates import Fate, Recruit
from llmscaler.plan.status import Outlook
from llmscaler.plan.world import Rejection, World

RETRY_REJECTED_AFTER = timedelta(seconds=10)
# So that a large scale-up does not keep drains and status waiting.
MAX_CREATIONS_PER_PLAN = 16


def belongings(
    world: World, spec: Spec, outlook: Outlook, pod_fates: list[Fate], now: datetime
) -> list[do.Action]:
    actions = list(_around_the_pods(world, spec, outlook, now))
    if _may_retry(world.pod_rejection, now) and not outlook.fleet.backing_off:
        actions += [do.CreateActivator()] * outlook.activation.create
        actions += [do.CreateFollower(f.leader) for f in pod_fates if isinstance(f, Recruit)]
        actions += [do.CreateLeader()] * outlook.fleet.to_start
    return actions[:MAX_CREATIONS_PER_PLAN]


def _around_the_pods(
    world: World, spec: Spec, outlook: Outlook, now: datetime
) -> Iterator[do.Action]:
    if not spec.network_policy.enabled:
        if world.network_policy != "Absent":
            yield do.DeletePolicy()
    elif world.network_policy != "Current" and _may_retry(world.policy_rejection, now):
        yield do.ApplyPolicy()
    if not spec.service.enabled:
        if world.has_service:
            yield do.DeleteService()
    elif world.service_port != spec.service.port and _may_retry(world.service_rejection, now):
        yield do.ApplyService(spec.service.port)
    budget = min_available(spec, outlook.fleet, now)
    if budget != world.min_available and _may_retry(world.budget_rejection, now):
        yield do.ApplyBudget(budget)


def _may_retry(rejection: Rejection | None, now: datetime) -> bool:
    return rejection is None or now - rejection.at >= RETRY_REJECTED_AFTER
