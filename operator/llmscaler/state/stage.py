"""Reads, from a pod's status, what Kubernetes is doing with it."""

from datetime import datetime

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.state.world import Stage


def stage_of(pod: Json) -> Stage:
    spec, status = pod["spec"], pod.get("status", {})
    conditions = {each["type"]: each for each in status.get("conditions", [])}
    inits, containers = (status.get(k, []) for k in ("initContainerStatuses", "containerStatuses"))
    since = _latest(pod["metadata"]["creationTimestamp"], _changed(conditions, "PodScheduled"))
    if not (node := spec.get("nodeName")):
        return Stage("Scheduling", since, spec.get("schedulerName", "default-scheduler"))
    if not (inits or containers):
        return Stage("Admission", since, node)
    if not any(each.get("containerID") for each in containers):
        return _before_the_containers(inits, since)
    began = _latest(*map(_running_since, containers), *(_ended(e, "lastState") for e in containers))
    return Stage("Running", max(since, began), _not_ready(spec, conditions, [*inits, *containers]))


def _before_the_containers(inits: list[Json], since: datetime) -> Stage:
    # Sidecars run on, so the last that runs is the one that is waited for.
    for each in reversed(inits):
        is_a_sidecar_that_is_up = each.get("started") and each.get("ready")
        is_ours_and_up = each["name"] == names.SIDECAR_CONTAINER and each.get("started")
        if (began := _running_since(each)) and not (is_a_sidecar_that_is_up or is_ours_and_up):
            return Stage("Init", _latest(began), each["name"])
    ends = (_ended(each, "state") for each in inits)
    return Stage("Setup", max(since, _latest(*ends, *map(_running_since, inits))))


def _not_ready(spec: Json, conditions: dict[str, Json], containers: list[Json]) -> str:
    gates = (each["conditionType"] for each in spec.get("readinessGates", []))
    closed = (g for g in gates if g != names.GATE and conditions.get(g, {}).get("status") != "True")
    others = (each for each in containers if each["name"] not in names.OUR_CONTAINERS)
    causes = [f"container {each['name']}" for each in others if not each.get("ready")]
    return " and ".join([*causes, *(f"the readiness gate {gate}" for gate in closed)])


def _running_since(container: Json) -> str | None:
    since: str | None = container.get("state", {}).get("running", {}).get("startedAt")
    return since


def _ended(container: Json, state: str) -> str | None:
    time: str | None = container.get(state, {}).get("terminated", {}).get("finishedAt")
    return time


def _changed(conditions: dict[str, Json], kind: str) -> str | None:
    time: str | None = conditions.get(kind, {}).get("lastTransitionTime")
    return time


def _latest(*times: str | None) -> datetime:
    return datetime.fromisoformat(max(filter(None, times), default="1970-01-01T00:00:00Z"))
