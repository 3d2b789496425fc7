"""The PodDisruptionBudget over a deployment's pods."""

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.manifests.params import Owner


def budget(owner: Owner, min_available: int) -> Json:
    labels = {names.DEPLOYMENT_LABEL: owner.name}
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": owner.metadata(owner.name, labels),
        "spec": {
            "selector": {"matchLabels": labels},
            "minAvailable": min_available,
            # A pod that serves nothing protects nothing.
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
    }
