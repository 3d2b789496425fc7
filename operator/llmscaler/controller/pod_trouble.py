"""Reads, from a pod's status, why it is not running."""

from llmscaler.api.base import Json
from llmscaler.plan.world import Trouble

MAX_MESSAGE = 500

_WAITING_REASONS = {
    "ErrImagePull": "ImagePull",
    "ImagePullBackOff": "ImagePull",
    "ErrImageNeverPull": "ImagePull",
    "InvalidImageName": "ImagePull",
    "CreateContainerConfigError": "ContainerConfig",
    "CreateContainerError": "ContainerConfig",
}


def trouble_of(status: Json) -> Trouble | None:
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition.get("reason") == "Unschedulable":
            return Trouble("Unschedulable", condition.get("message", ""))
    containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    return next(filter(None, map(_container_trouble, containers)), None)


def _container_trouble(container: Json) -> Trouble | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    if reason := _WAITING_REASONS.get(waiting.get("reason")):
        return Trouble(reason, waiting.get("message", waiting["reason"])[:MAX_MESSAGE])
    last = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if not last or "running" in state or not container.get("restartCount"):
        return None
    last_line = (last.get("message", "").strip().splitlines() or [""])[-1][:MAX_MESSAGE]
    out_of_memory = last.get("reason") == "OOMKilled" or "out of memory" in last_line.lower()
    detail = last_line or last.get("reason", "")
    message = f"container {container['name']} exited with status {last['exitCode']}: {detail}"
    return Trouble("OutOfMemory" if out_of_memory else "CrashLoop", message)
