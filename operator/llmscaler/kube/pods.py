"""Small questions about a pod's body."""

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.kube.store import Key


def is_ready(pod: Json) -> bool:
    conditions = pod.get("status", {}).get("conditions", [])
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
    return ready and "deletionTimestamp" not in pod["metadata"]


def has_ended(pod: Json) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def deployment_of(pod: Json) -> Key | None:
    labels = pod["metadata"].get("labels", {})
    name = labels.get(names.DEPLOYMENT_LABEL) or labels.get(names.ACTIVATOR_LABEL)
    return (pod["metadata"]["namespace"], name) if name else None
