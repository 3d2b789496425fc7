"""The objects that a deployment lacks, or no longer wants."""

from collections.abc import Iterator
from datetime import datetime

from llmscaler.api.spec import Spec
from llmscaler.plan import actions as do
from llmscaler.plan.disruption import min_available
from llmscaler.plan.groups import health
from llmscaler.plan.groups.replica_plan import Fleet
from llmscaler.plan.pods.desired import Fate, Recruit
from llmscaler.plan.pods.settings import with_proven_probe
from llmscaler.plan.status.build import Decisions
from llmscaler.state.world import Pod, Rejection, World

# So that a large scale-up does not keep drains and status waiting.
MAX_CREATIONS_PER_PLAN = 16


def belongings(
    world: World, spec: Spec | None, outlook: Decisions, pod_fates: list[Fate], now: datetime
) -> list[do.Action]:
    fleet = outlook.fleet
    actions = list(_around_the_pods(world, spec, now)) if spec else []
    if revision := spec or fleet.served:
        budget = min_available(world, revision.drain, fleet, now)
        if budget != world.min_available and _may_retry(world.budget_rejection, now):
            actions.append(do.ApplyBudget(budget))
    served = fleet.served and with_proven_probe(fleet.served, world)
    if served and world.revisions != (served,) and _may_retry(world.revision_rejection, now):
        actions.append(do.KeepRevision(served))
    if (
        (activator := outlook.activation.create)
        and _may_retry(world.pod_rejection(activator), now)
        and not health.back_off(fleet.failures, activator, now)
    ):
        actions.append(do.CreateActivator(activator))
    leaders = [fate.leader for fate in pod_fates if isinstance(fate, Recruit)]
    actions += _engine_pods(world, fleet, leaders, now)
    return actions[:MAX_CREATIONS_PER_PLAN]


def _engine_pods(
    world: World, fleet: Fleet, leaders: list[Pod], now: datetime
) -> Iterator[do.Action]:
    wanted = [each for each in fleet.supplies if fleet.lacks_pods(each) and not each.back_off]
    # They are tried again together and in order, so that quota that comes free goes to a repair.
    first_rejection = wanted[0].rejection if wanted else None
    for supply in (each for each in fleet.supplies if not each.back_off):
        if _may_retry(supply.rejection and (first_rejection or supply.rejection), now):
            yield from (
                do.CreateFollower(pod) for pod in leaders if pod.revision == supply.revision
            )
            yield from [
                do.CreateLeader(with_proven_probe(supply.revision, world))
            ] * supply.to_start


def _around_the_pods(world: World, spec: Spec, now: datetime) -> Iterator[do.Action]:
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


def _may_retry(rejection: Rejection | None, now: datetime) -> bool:
    return rejection is None or rejection.is_due(now)
