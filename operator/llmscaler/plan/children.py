"""The objects that a deployment lacks, or no longer wants."""

from collections.abc import Iterator
from datetime import datetime

from llmscaler.api.spec import Revision, Spec
from llmscaler.plan import actions as do
from llmscaler.plan.disruption import min_available
from llmscaler.plan.groups import health
from llmscaler.plan.groups.replica_plan import ReplicaPlan
from llmscaler.plan.pods.desired import AddFollower, DesiredPod
from llmscaler.plan.pods.settings import with_proven_probe
from llmscaler.plan.status.build import Decisions
from llmscaler.state.world import Rejection, World

# So that a large scale-up does not keep drains and status waiting.
MAX_CREATIONS_PER_PLAN = 16


def sync_children(
    world: World,
    spec: Spec | None,
    decisions: Decisions,
    desired_pods: list[DesiredPod],
    now: datetime,
) -> list[do.Action]:
    plan = decisions.plan
    actions = list(_service_and_policy(world, spec, now)) if spec else []
    if revision := spec or plan.served:
        budget = min_available(world, revision.drain, plan, now)
        if budget != world.min_available and _may_retry(world.budget_rejection, now):
            actions.append(do.ApplyBudget(budget))
    served = plan.served and with_proven_probe(plan.served, world)
    if served and world.revisions[-1:] != (served,) and _may_retry(world.revision_rejection, now):
        actions.append(do.KeepRevision(served))
    if (activator := decisions.activator.create) and _may_create(world, plan, activator, now):
        actions.append(do.CreateActivator(activator))
    actions += _balancers(world, decisions, now)
    followers = [desired for desired in desired_pods if isinstance(desired, AddFollower)]
    actions += _engine_pods(world, plan, followers, now)
    return actions[:MAX_CREATIONS_PER_PLAN]


def _balancers(world: World, decisions: Decisions, now: datetime) -> Iterator[do.Action]:
    balancers, rejection = decisions.balancers, world.balancers_budget_rejection
    budget, revision = balancers.min_available, balancers.revision
    if budget != world.balancers_min_available and _may_retry(rejection, now):
        yield do.SetBalancersBudget(budget)
    if revision and balancers.to_create and _may_create(world, decisions.plan, revision, now):
        yield from [do.CreateBalancer(revision)] * balancers.to_create


def _may_create(world: World, plan: ReplicaPlan, revision: Revision, now: datetime) -> bool:
    backs_off = health.back_off(plan.failures, revision, now)
    return _may_retry(world.pod_rejection(revision), now) and not backs_off


def _engine_pods(
    world: World, plan: ReplicaPlan, followers: list[AddFollower], now: datetime
) -> Iterator[do.Action]:
    wanted = [each for each in plan.new_pods if plan.lacks_pods(each) and not each.back_off]
    # They are tried again together and in order, so that quota that comes free goes to a repair.
    first_rejection = wanted[0].rejection if wanted else None
    for batch in (each for each in plan.new_pods if not each.back_off):
        if _may_retry(first_rejection or batch.rejection, now):
            ours = (each for each in followers if each.leader.revision == batch.revision)
            yield from (do.CreateFollower(each.leader, each.node_rank) for each in ours)
            yield from [do.CreateLeader(with_proven_probe(batch.revision, world))] * batch.to_start


def _service_and_policy(world: World, spec: Spec, now: datetime) -> Iterator[do.Action]:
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
