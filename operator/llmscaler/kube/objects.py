"""Readers of pods and HPAs, and the format of timestamps."""

from datetime import UTC, datetime

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.kube.store import Key


def is_ready(pod: Json) -> bool:
    conditions = pod.get("status", {}).get("conditions", [])
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
    return ready and "deletionTimestamp" not in pod["metadata"]


def unready_since(pod: Json) -> datetime:
    metadata, conditions = pod["metadata"], pod.get("status", {}).get("conditions", [])
    times = (each.get("lastTransitionTime") for each in conditions if each["type"] == "Ready")
    since = metadata.get("deletionTimestamp") or next(times, None) or metadata["creationTimestamp"]
    return datetime.fromisoformat(since)


def has_ended(pod: Json) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def proxy_label(pod: Json) -> str | None:
    """That of an activator or of a balancer, by what cannot be edited. None for an engine's pod."""
    containers = {each["name"] for each in pod["spec"]["containers"]}
    if names.ENGINE_CONTAINER in containers:
        return None
    if names.BALANCER_CONTAINER in containers:
        return names.BALANCER_LABEL
    return names.ACTIVATOR_LABEL if names.ACTIVATOR_CONTAINER in containers else None


def deployment_of(body: Json) -> Key | None:
    """By its owner first, since anyone can edit a label."""
    metadata = body["metadata"]
    labels = metadata.get("labels", {})
    owners = (each for each in metadata.get("ownerReferences", []) if each["kind"] == names.KIND)
    name = next((owner["name"] for owner in owners), None)
    for label in (names.DEPLOYMENT_LABEL, names.ACTIVATOR_LABEL, names.BALANCER_LABEL):
        name = name or labels.get(label)
    # A pod with neither still needs a turn, to lose our finalizer.
    if not name and names.FINALIZER in metadata.get("finalizers", []):
        name = metadata["name"]
    return (metadata["namespace"], name) if name else None


def target_of(hpa: Json) -> Key | None:
    target = hpa["spec"]["scaleTargetRef"]
    ours = target["kind"] == names.KIND and target.get("apiVersion", "").startswith(names.GROUP)
    return (hpa["metadata"]["namespace"], target["name"]) if ours else None


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
