"""The PodDisruptionBudgets over a deployment's engines, and over its balancers."""

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.kube import kinds
from llmscaler.manifests.params import Owner


def budget(owner: Owner, min_available: int) -> Json:
    return _budget(owner, owner.name, names.DEPLOYMENT_LABEL, min_available)


def for_balancers(owner: Owner, min_available: int) -> Json:
    name = owner.name + kinds.CHILDREN[kinds.BALANCER_PDBS]
    return _budget(owner, name, names.BALANCER_LABEL, min_available)


def _budget(owner: Owner, name: str, label: str, min_available: int) -> Json:
    labels = {label: owner.name}
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": owner.metadata(name, labels),
        "spec": {
            "selector": {"matchLabels": labels},
            "minAvailable": min_available,
            # A pod that serves nothing protects nothing.
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
    }
