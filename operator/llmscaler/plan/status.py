"""The status. It holds nothing that changes with each request, so it is rarely written."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from llmscaler.api import names
from llmscaler.api.explanation import Phase
from llmscaler.api.spec import Spec
from llmscaler.api.status import EngineStatus, Status
from llmscaler.plan import conditions, leaks, sizing
from llmscaler.plan.activation import Activation
from llmscaler.plan.autoscaler import Scaling
from llmscaler.plan.conditions import Claim
from llmscaler.plan.engine import Engine
from llmscaler.plan.fleet import Fleet
from llmscaler.plan.stalls import stalls
from llmscaler.plan.world import Deployment, World


@dataclass(frozen=True)
class Outlook:
    """What the rest of the planner has decided."""

    fleet: Fleet
    activation: Activation
    scaling: Scaling | None
    # For each pod that is leaving, what it is doing.
    waits: Mapping[str, str]


def status_of(world: World, deployment: Deployment, outlook: Outlook, now: datetime) -> Status:
    fleet, scaling = outlook.fleet, outlook.scaling
    verdicts = leaks.verdicts(world, deployment.status)
    fields: dict[str, object] = {
        "observed_generation": deployment.generation,
        "selector": f"{names.DEPLOYMENT_LABEL}={world.name}",
        "gpu_verdicts": verdicts,
        "recent_failures": fleet.failures or None,
        "autoscaling": scaling.memory if scaling else None,
    }
    if spec := deployment.spec:
        kept = fleet.kept
        fields |= {
            "replicas": sum(each.planned_size for each in kept),
            "desired_replicas": sizing.reachable(spec, spec.replicas),
            "ready_replicas": sum(each.size for each in kept if each.routable),
            "updated_replicas": sum(e.planned_size for e in kept if e.revision == spec.revision),
            "url": f"http://{world.name}.{world.namespace}.svc:{spec.service.port}",
            "engines": [_engine_status(each, spec, fleet) for each in _by_name(fleet)],
        }
        claims = _standing(world, spec, outlook, now)
    else:
        claims = conditions.standing("Stalled", "InvalidSpec", deployment.invalid or "")
    claims.append(conditions.gpus_released(verdicts, world.pods))
    if scaling:
        claims.append(scaling.claim)
    fields["conditions"] = conditions.stamped(claims, deployment, now)
    return deployment.status.model_copy(update=fields)


def _by_name(fleet: Fleet) -> list[Engine]:
    return sorted([*fleet.kept, *fleet.leaving], key=lambda each: each.name)


def _standing(world: World, spec: Spec, outlook: Outlook, now: datetime) -> list[Claim]:
    fleet, waits = outlook.fleet, outlook.waits
    if trouble := next(stalls(world, spec, fleet, now), outlook.activation.trouble):
        return conditions.standing("Stalled", trouble.reason, trouble.message)
    desired = sizing.reachable(spec, spec.replicas)
    kept = fleet.kept
    ready = sum(engine.size for engine in kept if engine.routable)
    summary = f"{ready} of {desired} ranks serve"
    outdated = any(engine.revision != spec.revision for engine in _by_name(fleet))
    at_rest = all(
        engine.routable and not engine.resizing and engine.size == engine.planned_size
        for engine in kept
    )
    in_place = world.service_port is not None and outlook.activation.at_rest
    if ready == desired and at_rest and in_place and not outdated and not waits:
        asleep = "Sleeping" if outlook.activation.relief else "ScaledToZero"
        return conditions.standing("Ready", "Serving" if desired else asleep, summary)
    if spec.paused:
        return conditions.standing("Stalled", "Paused", f"{summary}; spec.paused is set")
    details = [f"{pod} is {doing}" for pod, doing in sorted(waits.items())]
    details += [f"{e.name}: {e.state.problem}" for e in kept if e.state and e.state.problem]
    reason = "RollingOut" if outdated else "Scaling" if ready or waits else "Starting"
    return conditions.standing("Reconciling", reason, "; ".join([summary, *details[:3]]))


def _engine_status(engine: Engine, spec: Spec, fleet: Fleet) -> EngineStatus:
    return EngineStatus(
        name=engine.name,
        phase=_phase(engine, fleet),
        ranks=engine.size if engine.works else 0,
        desired_ranks=fleet.staying.get(engine, 0),
        pods=[pod.name for pod in engine.pods],
        updated=engine.revision == spec.revision,
    )


def _phase(engine: Engine, fleet: Fleet) -> Phase:
    if engine not in fleet.leaving:
        return "Resizing" if engine.resizing else "Serving" if engine.routable else "Starting"
    if all(pod.progress.stopped_at for pod in engine.pods):
        return "Releasing"
    still_draining = engine.works and not (engine.state and engine.state.drained)
    return "Draining" if still_draining else "Stopping"
