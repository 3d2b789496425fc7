"""The balancers: in the Service in the engines' place, for as long as one of them serves."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from llmscaler.api.spec import Revision
from llmscaler.api.status import BalancerStatus
from llmscaler.plan.disruption import all_but_one
from llmscaler.plan.groups import health
from llmscaler.plan.groups.replica_plan import ReplicaPlan
from llmscaler.plan.pods.activator import ActivatorPlan, fits
from llmscaler.plan.pods.desired import ActivatorState, DesiredPod, Keep, may_linger, retired
from llmscaler.plan.pods.routing import has_older_sidecar
from llmscaler.state.group import Group, groups_of
from llmscaler.state.world import Problem, World


@dataclass(frozen=True)
class BalancerPlan:
    revision: Revision | None
    replicas: int
    # To the planner each is an engine of one pod, so it leaves by the same path.
    updated: tuple[Group, ...]
    # Unwanted, but serving until their replacements do.
    outdated: tuple[Group, ...]
    unwanted: tuple[Group, ...]
    problem: Problem | None

    @property
    def to_create(self) -> int:
        return self.replicas - len(self.updated)

    @property
    def ready(self) -> int:
        return sum(each.routable for each in (*self.updated, *self.outdated))

    @property
    def state(self) -> ActivatorState | None:
        return "There" if self.ready else "Coming" if self.revision and not self.problem else None

    @property
    def at_rest(self) -> bool:
        return self.ready == self.replicas and not (self.outdated or self.unwanted)

    @property
    def min_available(self) -> int | None:
        """Those that cannot start are not waited for, so that no node is held for good."""
        expected = self.ready if self.problem else max(self.ready, self.replicas)
        return all_but_one(expected) if self.revision else None

    def status(self, world: World) -> BalancerStatus | None:
        if self.revision is None:
            return None
        older = sum(pod.leads and has_older_sidecar(pod) for pod in world.pods)
        return BalancerStatus(
            replicas=self.replicas, ready_replicas=self.ready, older_engines=older or None
        )


def plan_balancers(world: World, plan: ReplicaPlan, now: datetime) -> BalancerPlan:
    revision, replicas = _wanted(world)
    balancers = groups_of(pod for pod in world.balancers if pod.owned)
    balancers.sort(key=lambda each: (each.routable, each.works), reverse=True)
    updated = [each for each in balancers if fits(each, revision)][:replicas]
    others = [each for each in balancers if each not in updated]
    lacking = replicas - sum(each.routable for each in updated)
    outdated = [each for each in others if each.routable][:lacking]
    problems = [
        Problem(problem.reason, f"{each.name}: {problem.message}")
        for each in updated
        if (problem := each.pods[0].problem or _cut_off(each, now))
    ]
    if revision and len(updated) < replicas:
        rejection = world.pod_rejection(revision)
        problems += [rejection.problem] if rejection else []
        problems += filter(None, [health.back_off(plan.failures, revision, now)])
    if revision and world.balancers_budget_rejection and world.balancers_min_available is None:
        problems.append(world.balancers_budget_rejection.problem)
    unwanted = tuple(each for each in others if each not in outdated)
    problem = next(iter(problems), None)
    return BalancerPlan(revision, replicas, tuple(updated), tuple(outdated), unwanted, problem)


def balancer_pods(
    balancers: BalancerPlan, plan: ReplicaPlan, activator: ActivatorPlan, now: datetime
) -> Iterator[DesiredPod]:
    for each in (*balancers.updated, *balancers.outdated):
        yield Keep(each.pods[0], serves=each.state.serving if each.state else None)
    engines_are_back = bool(plan.routable) and not any(
        engine.pods[0].progress.behind_balancers for engine in plan.routable
    )
    is_covered = balancers.ready or engines_are_back or activator.state == "There"
    cover_is_coming = plan.routable or plan.cover_is_coming or activator.state or balancers.state
    for each in balancers.unwanted:
        lingers = not is_covered and bool(cover_is_coming) and may_linger(each, now)
        yield from retired(each, "it is no longer needed", lingers)


def _wanted(world: World) -> tuple[Revision | None, int]:
    deployment = world.deployment
    if deployment is None:
        return None, 0
    if deployment.spec:
        balancer = deployment.spec.balancer
        return world.balancer_revision, balancer.replicas if balancer else 0
    # An unreadable spec removes nothing, and one that is deleted is replaced.
    owned = (pod for pod in world.balancers if pod.owned)
    model = max(owned, key=lambda pod: (pod.gate is not None, pod.created), default=None)
    status = deployment.status.balancer
    return (model.revision, status.replicas) if model and status else (None, 0)


def _cut_off(balancer: Group, now: datetime) -> Problem | None:
    state, pod = balancer.state, balancer.pods[0]
    if state and state.problem and now - (pod.sidecar_started or now) >= health.SIDECAR_START:
        return Problem(
            "SidecarUnreachable", f"{state.problem}: look at network policies and meshes"
        )
    return None
