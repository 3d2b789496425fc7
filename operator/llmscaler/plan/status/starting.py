"""What a pod that does not serve yet is doing, and when that is a fault."""

from datetime import datetime, timedelta

from llmscaler.api import names
from llmscaler.state.world import Pod, Problem, Stage

# Within these, Kubernetes often gets over an error by itself.
SETUP_GRACE, READINESS_GRACE = timedelta(seconds=30), timedelta(seconds=35)

_REASONS = {
    "FailedMount": "VolumeMount",
    "FailedAttachVolume": "VolumeMount",
    "FailedMapVolume": "VolumeMount",
    "FailedPrepareDynamicResources": "DeviceClaim",
}


def activity(pod: Pod, now: datetime) -> str | None:
    """In whole minutes, so that the status is seldom written."""
    if pod.stage is None or pod.leaving or (pod.gate and not pod.stage.detail):
        return None
    minutes = (now - pod.stage.since) // timedelta(minutes=1)
    duration = f"{minutes} min" if minutes > 0 else "under a minute"
    return f"{pod.name} has been {doing(pod, pod.stage)} for {duration}"


def doing(pod: Pod, stage: Stage) -> str:
    match stage.name:
        case "Scheduling":
            return "waiting for a node"
        case "Admission":
            return f"waiting for the kubelet of {stage.detail}"
        case "Setup" if pod.event and pod.event.reason == "Pulling":
            return f"p{pod.event.message[1:]}"
        case "Setup":
            return "getting its volumes, network and images"
        case "Init" if stage.detail != names.SIDECAR_CONTAINER:
            return f"running the init container {stage.detail}"
        case "Init":
            return "waiting for its engine's other pods" if pod.revision.nodes > 1 else "starting"
    return _while_it_runs(pod, stage)


def obstacle(pod: Pod, now: datetime) -> Problem | None:
    """What keeps it from serving, where no container has failed."""
    if (stage := pod.stage) is None or pod.leaving or pod.problem or pod.gated:
        return None
    if stage.name == "Running":
        since = pod.state.serving_since if pod.state and pod.state.serving else None
        if stage.detail and since and now - since >= READINESS_GRACE:
            message = f"{pod.name}: its engine serves, but {stage.detail} is not ready"
            return Problem("PodNotReady", message)
    elif now - stage.since >= SETUP_GRACE:
        return _before_it_runs(pod, stage)
    return None


def _before_it_runs(pod: Pod, stage: Stage) -> Problem | None:
    if stage.name == "Scheduling":
        return Problem("NotScheduled", f"{pod.name}: {stage.detail} has not looked at it")
    if stage.name == "Admission":
        return Problem("PodNotStarted", f"{pod.name}: {stage.detail} has not taken it on")
    if stage.name == "Setup" and (event := pod.event) and event.is_warning:
        reason = _REASONS.get(event.reason, "PodNotStarted")
        return Problem(reason, f"{pod.name}: {event.reason}: {event.message}")
    return None


def _while_it_runs(pod: Pod, stage: Stage) -> str:
    state = pod.state
    if not pod.leads:
        return "joining its engine"
    if state and state.serving:
        return f"waiting for {stage.detail}" if stage.detail else "becoming ready"
    if state and state.adapters is not None and state.models:
        return "loading its adapters"
    return "warming up" if state and state.problem else "loading its model"
