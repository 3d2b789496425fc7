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
from llmscaler.plan.groups.replica_plan import ReplicaPlan
from llmscaler.plan.groups.replicas import paused_size
from llmscaler.plan.pods import adapters, settings
from llmscaler.plan.pods.activator import ActivatorPlan
from llmscaler.plan.pods.balancers import BalancerPlan
from llmscaler.plan.pods.routing import Routing
from llmscaler.plan.status import availability, conditions, starting
from llmscaler.plan.status.advice import advised
from llmscaler.plan.status.conditions import ConditionUpdate
from llmscaler.plan.status.stalled import stalls
from llmscaler.state.group import Group
from llmscaler.state.phase import phase_of
from llmscaler.state.world import LLMDeployment, Problem, World

MOST_EXPLAINED = 32


@dataclass(frozen=True)
class Decisions:
    """What the rest of the planner has decided."""

    plan: ReplicaPlan
    activator: ActivatorPlan
    balancers: BalancerPlan
    routing: Routing
    scaling: Scaling | None
    leaving: list[Explanation]


def status_of(
    world: World, deployment: LLMDeployment, decisions: Decisions, now: datetime
) -> Status:
    plan, scaling, spec = decisions.plan, decisions.scaling, deployment.spec
    verdicts = leaks.verdicts(world, deployment.status)
    start, keyring = deployment.status.unfinished_start, decisions.routing.keyring
    if spec:
        of_proxies = decisions.activator.problem or decisions.balancers.problem
        problem = next(stalls(world, spec, plan, now), of_proxies)
        start = availability.unfinished_start(world, spec, plan, problem, deployment.status)
        if start and spec.replicas == 0 and not problem:
            problem = Problem(start.reason, f"it is asleep, and did not serve: {start.message}")
        updates = (
            conditions.main_conditions("Stalled", problem.reason, advised(problem))
            if problem
            else _main_conditions(world, spec, decisions, now)
        )
    else:
        assert deployment.invalid
        updates = conditions.main_conditions(
            "Stalled", deployment.invalid.reason, deployment.invalid.message
        )
    updates.append(availability.available(world, spec, start, deployment.status))
    updates.append(conditions.gpus_released(verdicts, world.pods))
    updates += [scaling.condition] if scaling else []
    always = Status(
        observed_generation=deployment.generation,
        selector=f"{names.DEPLOYMENT_LABEL}={world.name}",
        replicas=sum(each.planned_size for each in plan.kept),
        ready_replicas=sum(each.size for each in plan.routable),
        start_seconds=_start_seconds(plan, deployment.status),
        gpu_verdicts=verdicts,
        leaving=decisions.leaving[:MOST_EXPLAINED] or None,
        models=decisions.routing.models,
        routers=routers.statuses(world) or None,
        recent_failures=list(plan.failures) or None,
        failed_resizes=list(plan.failed_resizes) or None,
        failed_placements=list(plan.failed_placements) or None,
        unfinished_start=start,
        api_keys=keyring.keys if keyring else None,
        replicas_in_manifest=_replicas_in_manifest(deployment),
        warnings=list(deployment.warnings) or None,
        autoscaling=scaling.memory if scaling else None,
        conditions=conditions.with_timestamps(updates, deployment, now),
    )
    status = merged(deployment.status, always)
    if spec or decisions.balancers.revision:
        status = merged(status, Status(balancer=decisions.balancers.status(world)))
    return merged(status, _from_spec(world, spec, plan, deployment.status)) if spec else status


def _from_spec(world: World, spec: Spec, plan: ReplicaPlan, before: Status) -> Status:
    """The fields that stay as they are while the spec cannot be read."""
    url = f"http://{world.name}.{world.namespace}.svc:{spec.service.port}"
    rollout = plan.rollout.status if plan.rollout else None
    return Status(
        desired_replicas=sizing.reachable(spec, spec.replicas),
        updated_replicas=sum(e.planned_size for e in plan.kept if e.revision == spec.revision),
        paused_replicas=paused_size(before) if spec.paused else None,
        url=url if spec.service.enabled else None,
        engines=[_engine_status(world, each, spec, plan) for each in _by_name(plan)],
        rollout=before.rollout if spec.paused else rollout,
    )


def _replicas_in_manifest(deployment: LLMDeployment) -> bool | None:
    if deployment.spec is None:
        return deployment.status.replicas_in_manifest
    return (deployment.size_is_from_manifest and deployment.spec.replicas > 1) or None


def _start_seconds(plan: ReplicaPlan, before: Status) -> int | None:
    """Of an engine that serves for the first time: a gate can open again much later."""
    starting = {each.name for each in before.engines if each.phase == "Starting"}
    leaders = (each.pods[0] for each in plan.routable if each.name in starting)
    times = (
        pod.gate_changed - pod.created for pod in leaders if pod.gate_changed and not pod.restarts
    )
    return max((round(each.total_seconds()) for each in times), default=before.start_seconds)


def _by_name(plan: ReplicaPlan) -> list[Group]:
    return sorted([*plan.kept, *plan.leaving], key=lambda each: each.name)


def _main_conditions(
    world: World, spec: Spec, decisions: Decisions, now: datetime
) -> list[ConditionUpdate]:
    plan, waits, balancers = decisions.plan, decisions.leaving, decisions.balancers
    desired = sizing.reachable(spec, spec.replicas)
    kept = plan.kept
    ready = sum(engine.size for engine in kept if engine.routable)
    summary = f"{ready} of {desired} ranks serve"
    outdated = any(engine.revision != spec.revision for engine in _by_name(plan))
    at_rest = all(
        engine.routable and engine.resize is None and engine.size == engine.planned_size
        for engine in kept
    )
    in_place = (
        decisions.activator.at_rest
        and balancers.at_rest
        and all(
            bool(engine.pods[0].progress.behind_balancers) == bool(balancers.ready)
            for engine in kept
        )
        and (world.service_port is not None or not spec.service.enabled)
        and (world.network_policy == "Current" or not spec.network_policy.enabled)
    )
    unresponsive = [engine for engine in kept if engine.unresponsive]
    changing = sorted({n for e in kept for n in adapters.changing(e.pods[0], world) if e.works})
    is_settled = at_rest and in_place and not (outdated or waits or unresponsive)
    if ready == desired and is_settled and not changing:
        asleep = "Sleeping" if availability.can_wake(world, spec) else "ScaledToZero"
        summary += _stale_settings(world)
        return conditions.main_conditions("Ready", "Serving" if desired else asleep, summary)
    if spec.paused:
        return conditions.main_conditions("Stalled", "Paused", f"{summary}; spec.paused is set")
    details = [f"{each.pod} is {each.blocked_by}" for each in waits]
    if balancers.ready < balancers.replicas:
        details.append(f"{balancers.ready} of {balancers.replicas} balancers serve")
    details += [f"{e.name}: {e.state.problem}" for e in kept if e.state and e.state.problem]
    details += [f"the adapters {', '.join(changing)} are changing"] * bool(changing)
    details += [
        f"{e.name} is not in every router yet" for e in kept if e.works and e.pods[0].unlisted
    ]
    details += [
        f"{check.pod.name}: {check.message}"
        for engine, target in plan.staying.items()
        if target > engine.size
        and (check := rank_release.blocking_check(engine, now))
        and check.outcome
    ]
    loading = (pod for engine in plan.staying if not engine.unresponsive for pod in engine.pods)
    details += filter(None, (starting.activity(pod, now) for pod in loading))
    reason = "RollingOut" if outdated else "Scaling" if ready or waits else "Starting"
    if unresponsive and not (outdated or waits):
        reason = "EngineUnresponsive"
    if ready == desired and is_settled:
        reason = "ChangingAdapters"
    return conditions.main_conditions("Reconciling", reason, "; ".join([summary, *details[:3]]))


def _stale_settings(world: World) -> str:
    stale = [fields for pod in world.pods if (fields := settings.stale(pod, world))]
    if not stale:
        return ""
    which = ", ".join(sorted(set.union(*stale)))
    return f"; {len(stale)} pods of an older release keep their earlier {which} until replaced"


def _engine_status(world: World, engine: Group, spec: Spec, plan: ReplicaPlan) -> EngineStatus:
    return EngineStatus(
        name=engine.name,
        phase=_phase(engine, plan),
        ranks=engine.size if engine.works else 0,
        desired_ranks=plan.staying.get(engine, 0),
        pods=[pod.name for pod in engine.pods],
        updated=engine.revision == spec.revision,
        stale_settings=sorted({f for pod in engine.pods for f in settings.stale(pod, world)})
        or None,
    )


def _phase(engine: Group, plan: ReplicaPlan) -> Phase:
    """It is Draining from the decision on, and Releasing once all its pods are."""
    phases = [phase_of(pod) for pod in engine.pods]
    if engine not in plan.leaving:
        has_started = engine.routable or engine.unresponsive
        return "Resizing" if engine.resizing else "Serving" if has_started else "Starting"
    if set(phases) == {"Releasing"}:
        return "Releasing"
    return "Stopping" if phases[0] in ("Stopping", "Releasing") or not engine.works else "Draining"
