"""The activator: in the Service exactly while no engine is."""

from dataclasses import dataclass, field
from datetime import datetime

from llmscaler.api.spec import Revision
from llmscaler.plan.groups.replica_plan import ReplicaPlan
from llmscaler.plan.pods.desired import ActivatorState, DesiredPod, Keep, may_linger, retired
from llmscaler.state.group import Group, groups_of
from llmscaler.state.world import Problem, World


@dataclass
class ActivatorPlan:
    pods: list[DesiredPod] = field(default_factory=list)
    create: Revision | None = None
    state: ActivatorState | None = None
    at_rest: bool = True
    problem: Problem | None = None


def plan_activator(
    world: World, plan: ReplicaPlan, now: datetime, balancers: ActivatorState | None
) -> ActivatorPlan:
    """Balancers do its work, once they are there."""
    is_replaced = balancers == "There" or (balancers == "Coming" and not world.activators)
    wanted, result = None if is_replaced else _wanted(world), ActivatorPlan()
    # To the planner an activator is an engine of one pod, so it leaves by the same path.
    activators = groups_of(world.activators)
    fit = (each for each in activators if fits(each, wanted))
    chosen = max(fit, key=lambda each: (each.routable, each.works), default=None)
    needed = not plan.routable and balancers != "There"
    if chosen and chosen.leader:
        serves = needed if chosen.state else None
        result.pods.append(Keep(chosen.leader, serves=serves))
        result.at_rest = chosen.works and chosen.routable == needed
        if problem := chosen.leader.problem:
            result.problem = Problem(problem.reason, f"{chosen.name}: {problem.message}")
    elif wanted:
        result.create, result.at_rest = wanted, False
        rejection = world.pod_rejection(wanted)
        result.problem = rejection.problem if rejection else None
    if wanted and not result.problem:
        result.state = "There" if chosen and chosen.routable else "Coming"
    uncovered = needed and result.state != "There"
    cover_is_coming = result.state == "Coming" or plan.cover_is_coming
    for other in activators:
        if other is not chosen:
            lingers = uncovered and cover_is_coming and may_linger(other, now)
            result.pods += retired(other, "it is no longer needed", lingers)
    return result


def _wanted(world: World) -> Revision | None:
    deployment = world.deployment
    if deployment and deployment.spec is None:
        # An unreadable spec removes nothing, and one that is deleted is replaced.
        newest = sorted(world.activators, key=lambda pod: pod.created, reverse=True)
        return next((pod.revision for pod in newest if pod.owned), None)
    # Nothing of ours would wake a deployment that an HPA sizes.
    if deployment is None or deployment.spec is None or world.hpa:
        return None
    return deployment.spec.activator_revision


def fits(proxy: Group, wanted: Revision | None) -> bool:
    pod = proxy.pods[0]
    return pod.owned and pod.revision == wanted and not pod.terminating and not proxy.displaced
