"""The activator: in the Service exactly while no engine is."""

from dataclasses import dataclass, field
from datetime import datetime

from llmscaler.api.spec import Revision
from llmscaler.plan.groups.replica_plan import Fleet
from llmscaler.plan.pods.desired import Fate, Relief, Stay, may_linger, retired
from llmscaler.state.group import Group, groups_of
from llmscaler.state.world import Problem, World


@dataclass
class Activation:
    upstreams: list[str]
    fates: list[Fate] = field(default_factory=list)
    create: Revision | None = None
    relief: Relief | None = None
    at_rest: bool = True
    trouble: Problem | None = None


def activation(world: World, fleet: Fleet, now: datetime) -> Activation:
    wanted = _wanted(world)
    plan = Activation(sorted(e.leader.ip for e in fleet.routable if e.leader and e.leader.ip))
    # To the planner an activator is an engine of one pod, so it leaves by the same path.
    activators = groups_of(world.activators)
    fit = (each for each in activators if _fits(each, wanted))
    chosen = max(fit, key=lambda each: (each.routable, each.works), default=None)
    needed = not fleet.routable
    if chosen and chosen.leader:
        serves = needed if chosen.state else None
        plan.fates.append(Stay(chosen.leader, serves=serves))
        plan.at_rest = chosen.works and chosen.routable == needed
        if trouble := chosen.leader.trouble:
            plan.trouble = Problem(trouble.reason, f"{chosen.name}: {trouble.message}")
    elif wanted:
        plan.create, plan.at_rest = wanted, False
        rejection = world.pod_rejection(wanted)
        plan.trouble = rejection.trouble if rejection else None
    if wanted and not plan.trouble:
        plan.relief = "There" if chosen and chosen.routable else "Coming"
    uncovered = needed and plan.relief != "There"
    cover_is_coming = plan.relief == "Coming" or fleet.cover_is_coming
    for other in activators:
        if other is not chosen:
            lingers = uncovered and cover_is_coming and may_linger(other, now)
            plan.fates += retired(other, "it is no longer needed", lingers)
    return plan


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


def _fits(activator: Group, wanted: Revision | None) -> bool:
    pod = activator.pods[0]
    return pod.owned and pod.revision == wanted and not pod.going and not activator.displaced
