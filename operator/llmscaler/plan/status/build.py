"""The status. It holds nothing that changes with each request, so it is rarely written."""

from dataclasses import dataclass
from datetime import datetime

from llmscaler.api import names
from llmscaler.api.explanation import Explanation, Phase
from llmscaler.api.spec import Spec
from llmscaler.api.status import EngineStatus, Status
from llmscaler.common.models import merged
from llmscaler.plan import routers
from llmscaler.plan.autoscaling.autoscaler import Scaling
from llmscaler.plan.gpu import leaks, rank_release
from llmscaler.plan.groups import sizing
from llmscaler.plan.groups.replica_plan import Fleet
from llmscaler.plan.groups.replicas import paused_size
from llmscaler.plan.pods import settings
from llmscaler.plan.pods.activator import Activation
from llmscaler.plan.status import conditions
from llmscaler.plan.status.conditions import Claim
from llmscaler.plan.status.stalled import stalls
from llmscaler.state.group import Group
from llmscaler.state.phase import phase_of
from llmscaler.state.world import LLMDeployment, World

MOST_EXPLAINED = 32


@dataclass(frozen=True)
class Decisions:
    """What the rest of the planner has decided."""

    fleet: Fleet
    activation: Activation
    scaling: Scaling | None
    leaving: list[Explanation]


def status_of(world: World, deployment: LLMDeployment, outlook: Decisions, now: datetime) -> Status:
    fleet, scaling, spec = outlook.fleet, outlook.scaling, deployment.spec
    verdicts = leaks.verdicts(world, deployment.status)
    if spec:
        claims = _standing(world, spec, outlook, now)
    else:
        assert deployment.invalid
        claims = conditions.standing(
            "Stalled", deployment.invalid.reason, deployment.invalid.message
        )
    claims.append(conditions.gpus_released(verdicts, world.pods))
    claims += [scaling.claim] if scaling else []
    always = Status(
        observed_generation=deployment.generation,
        selector=f"{names.DEPLOYMENT_LABEL}={world.name}",
        replicas=sum(each.planned_size for each in fleet.kept),
        ready_replicas=sum(each.size for each in fleet.routable),
        gpu_verdicts=verdicts,
        leaving=outlook.leaving[:MOST_EXPLAINED] or None,
        routers=routers.statuses(world) or None,
        recent_failures=list(fleet.failures) or None,
        failed_resizes=list(fleet.failed_resizes) or None,
        autoscaling=scaling.memory if scaling else None,
        conditions=conditions.stamped(claims, deployment, now),
    )
    status = merged(deployment.status, always)
    return merged(status, _from_spec(world, spec, fleet, deployment.status)) if spec else status


def _from_spec(world: World, spec: Spec, fleet: Fleet, before: Status) -> Status:
    """The fields that stay as they are while the spec cannot be read."""
    url = f"http://{world.name}.{world.namespace}.svc:{spec.service.port}"
    rollout = fleet.rollout.status if fleet.rollout else None
    return Status(
        desired_replicas=sizing.reachable(spec, spec.replicas),
        updated_replicas=sum(e.planned_size for e in fleet.kept if e.revision == spec.revision),
        paused_replicas=paused_size(before) if spec.paused else None,
        url=url if spec.service.enabled else None,
        engines=[_engine_status(world, each, spec, fleet) for each in _by_name(fleet)],
        rollout=before.rollout if spec.paused else rollout,
    )


def _by_name(fleet: Fleet) -> list[Group]:
    return sorted([*fleet.kept, *fleet.leaving], key=lambda each: each.name)


def _standing(world: World, spec: Spec, outlook: Decisions, now: datetime) -> list[Claim]:
    fleet, waits = outlook.fleet, outlook.leaving
    if trouble := next(stalls(world, spec, fleet, now), outlook.activation.trouble):
        return conditions.standing("Stalled", trouble.reason, trouble.message)
    desired = sizing.reachable(spec, spec.replicas)
    kept = fleet.kept
    ready = sum(engine.size for engine in kept if engine.routable)
    summary = f"{ready} of {desired} ranks serve"
    outdated = any(engine.revision != spec.revision for engine in _by_name(fleet))
    at_rest = all(
        engine.routable and engine.resize is None and engine.size == engine.planned_size
        for engine in kept
    )
    in_place = (
        outlook.activation.at_rest
        and (world.service_port is not None or not spec.service.enabled)
        and (world.network_policy == "Current" or not spec.network_policy.enabled)
    )
    paused = [engine for engine in kept if engine.unresponsive]
    if ready == desired and at_rest and in_place and not (outdated or waits or paused):
        asleep = "Sleeping" if outlook.activation.relief else "ScaledToZero"
        summary += _stale_settings(world)
        return conditions.standing("Ready", "Serving" if desired else asleep, summary)
    if spec.paused:
        return conditions.standing("Stalled", "Paused", f"{summary}; spec.paused is set")
    details = [f"{each.pod} is {each.blocked_by}" for each in waits]
    details += [f"{e.name}: {e.state.problem}" for e in kept if e.state and e.state.problem]
    details += [
        f"{e.name} is not in every router yet" for e in kept if e.works and e.pods[0].unlisted
    ]
    details += [
        f"{sight.pod.name}: {sight.message}"
        for engine, target in fleet.staying.items()
        if target > engine.size and (sight := rank_release.obstacle(engine, now)) and sight.outcome
    ]
    reason = "RollingOut" if outdated else "Scaling" if ready or waits else "Starting"
    if paused and not (outdated or waits):
        reason = "EngineUnresponsive"
    return conditions.standing("Reconciling", reason, "; ".join([summary, *details[:3]]))


def _stale_settings(world: World) -> str:
    stale = [fields for pod in world.pods if (fields := settings.stale(pod, world))]
    if not stale:
        return ""
    which = ", ".join(sorted(set.union(*stale)))
    return f"; {len(stale)} pods of an older release keep their earlier {which} until replaced"


def _engine_status(world: World, engine: Group, spec: Spec, fleet: Fleet) -> EngineStatus:
    return EngineStatus(
        name=engine.name,
        phase=_phase(engine, fleet),
        ranks=engine.size if engine.works else 0,
        desired_ranks=fleet.staying.get(engine, 0),
        pods=[pod.name for pod in engine.pods],
        updated=engine.revision == spec.revision,
        stale_settings=sorted({f for pod in engine.pods for f in settings.stale(pod, world)})
        or None,
    )


def _phase(engine: Group, fleet: Fleet) -> Phase:
    """It is Draining from the decision on, and Releasing once all its pods are."""
    phases = [phase_of(pod) for pod in engine.pods]
    if engine not in fleet.leaving:
        has_started = engine.routable or engine.unresponsive
        return "Resizing" if engine.resizing else "Serving" if has_started else "Starting"
    if set(phases) == {"Releasing"}:
        return "Releasing"
    return "Stopping" if phases[0] in ("Stopping", "Releasing") or not engine.works else "Draining"
