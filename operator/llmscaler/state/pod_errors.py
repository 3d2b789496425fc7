"""Reads, from a pod's status, why it is not running."""

import re

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.redaction import redacted
from llmscaler.state.world import Exit, Problem

MAX_MESSAGE = 500

# The second is how vLLM finds a GPU that something else still holds.
_OUT_OF_MEMORY = re.compile(r"out of memory|Free memory on device", re.IGNORECASE)
# The kubelet fills these in.
_VARIABLE = re.compile(r"\$\(([^()]+)\)")

_UNSCHEDULED = ("Unschedulable", "SchedulerError")
_WAITING_REASONS = {
    "ErrImagePull": "ImagePull",
    "ImagePullBackOff": "ImagePull",
    "ErrImageNeverPull": "ImagePull",
    "InvalidImageName": "ImagePull",
    "CreateContainerConfigError": "ContainerConfig",
    "CreateContainerError": "ContainerConfig",
}


def problem_of(status: Json, spec: Json | None = None) -> Problem | None:
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition.get("reason") in _UNSCHEDULED:
            return Problem("Unschedulable", condition.get("message", ""))
    all_gates = (each["name"] for each in (spec or {}).get("schedulingGates", []))
    if gates := [name for name in all_gates if name != names.SCHEDULING_GATE]:
        return Problem("SchedulingGated", f"it waits for the scheduling gate {', '.join(gates)}")
    containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    return next(filter(None, (_container_problem(each, spec or {}) for each in containers)), None)


def engine_exit(status: Json, spec: Json) -> Exit | None:
    for container in status.get("containerStatuses", []):
        if container["name"] == names.ENGINE_CONTAINER and (last := _last_exit(container)):
            return Exit(last.get("finishedAt") or "", _crash(container, last, spec).message)
    return None


def _last_exit(container: Json) -> Json | None:
    states = (container.get(name, {}).get("terminated") for name in ("state", "lastState"))
    return next(filter(None, states), None)


def _container_problem(container: Json, spec: Json) -> Problem | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    if reason := _WAITING_REASONS.get(waiting.get("reason")):
        return Problem(reason, waiting.get("message", waiting["reason"])[:MAX_MESSAGE])
    last = _last_exit(container)
    # One crash is an accident, and its second attempt may yet succeed.
    if not last or container.get("restartCount", 0) < (2 if "running" in state else 1):
        return None
    return _crash(container, last, spec)


def _crash(container: Json, last: Json, spec: Json) -> Problem:
    lines = redacted(_log_tail(container["name"], last)).strip().splitlines()
    about_memory = [line for line in lines if _OUT_OF_MEMORY.search(line)]
    out_of_memory = last.get("reason") == "OOMKilled" or about_memory
    detail = (about_memory or lines or [last.get("reason", "")])[-1][:MAX_MESSAGE]
    if _flags_may_hold_a_secret(container["name"], spec):
        detail = "see its log, which is not quoted as its flags may hold a secret"
    message = f"container {container['name']} exited with status {last['exitCode']}: {detail}"
    return Problem("OutOfMemory" if out_of_memory else "CrashLoop", message)


def _flags_may_hold_a_secret(name: str, spec: Json) -> bool:
    """A program that refuses a flag quotes it, and we cannot hide a value that we may not read."""
    containers = spec.get("initContainers", []) + spec.get("containers", [])
    container: Json = next((each for each in containers if each["name"] == name), {})
    known = {
        each["name"]
        for each in container.get("env", [])
        if "secretKeyRef" not in each.get("valueFrom", {})
        and not _VARIABLE.search(each.get("value", ""))
    }
    words = " ".join(container.get("command", []) + container.get("args", []))
    return not known.issuperset(_VARIABLE.findall(words))


def _log_tail(container: str, terminated: Json) -> str:
    text: str = terminated.get("message", "")
    if container not in names.OUR_CONTAINERS:
        return text
    # In JSON, a traceback is one line that ends with its cause. The kubelet may cut its start off.
    return text.strip().removesuffix('"}').replace("\\n", "\n")
