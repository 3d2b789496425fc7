"""Which deployment a HorizontalPodAutoscaler scales."""

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.kube.store import Key


def target_of(hpa: Json) -> Key | None:
    target = hpa["spec"]["scaleTargetRef"]
    ours = target["kind"] == names.KIND and target.get("apiVersion", "").startswith(names.GROUP)
    return (hpa["metadata"]["namespace"], target["name"]) if ours else None
