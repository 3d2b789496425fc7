"""Objects that scenarios apply beside an LLMDeployment."""

from e2e.harness.kubectl import Json

ELASTIC = {"minRanksPerEngine": 2, "maxRanksPerEngine": 4}


def hpa(name: str, least: int, most: int, per_rank: int, *, per_pod: bool = False) -> Json:
    """A stock HPA, with a short window so that it can be watched coming down."""
    target = {"apiVersion": "llmscaler.dev/v1alpha1", "kind": "LLMDeployment", "name": name}
    goal = {
        "metric": {"name": "llmscaler_requests_in_flight"},
        "target": {"type": "AverageValue", "averageValue": str(per_rank)},
    }
    by_object = {"type": "Object", "object": {"describedObject": target, **goal}}
    return {
        "apiVersion": "autoscaling/v2",
        "kind": "HorizontalPodAutoscaler",
        "metadata": {"name": name},
        "spec": {
            "scaleTargetRef": target,
            "minReplicas": least,
            "maxReplicas": most,
            "metrics": [{"type": "Pods", "pods": goal} if per_pod else by_object],
            "behavior": {"scaleDown": {"stabilizationWindowSeconds": 5}},
        },
    }
