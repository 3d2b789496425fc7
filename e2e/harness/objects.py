"""Objects that scenarios apply beside an LLMDeployment."""

import os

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


def simulating(**variables: object) -> Json:
    """An `engine` section that sets the simulator's timings and faults."""
    return {"env": [{"name": f"SIM_{k.upper()}", "value": str(v)} for k, v in variables.items()]}


def release(version: str, **variables: str) -> Json:
    """An `engine` section that makes the simulator play one release of vLLM."""
    values = {"PYTHONPATH": f"/opt/vllm/{version}", **variables}
    return {"env": [{"name": name, "value": value} for name, value in values.items()]}


def on_node(node: str) -> Json:
    """A `podTemplate` section."""
    return {"spec": {"nodeSelector": {"kubernetes.io/hostname": node}}}


def over_both_nodes(name: str) -> Json:
    """A `podTemplate` section that spreads engines evenly over the nodes that are there."""
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "nodeTaintsPolicy": "Honor",
        "labelSelector": {"matchLabels": {"llmscaler.dev/deployment": name}},
    }
    return {"spec": {"topologySpreadConstraints": [spread]}}


def gpu_quota(gpus: int) -> Json:
    spec = {"hard": {"requests.nvidia.com/gpu": str(gpus)}}
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpus"}, "spec": spec}


def node_tool(name: str, node: str, *command: str, gpus: int = 0) -> Json:
    """A pod that sees the node's simulated GPUs and its kubelet's records, and may take GPUs."""
    folders = {
        "gpus": "/run/sim-gpu",
        "devices": "/var/lib/kubelet/device-plugins",
        "pods": "/var/log/pods",
    }
    container = {
        "name": "tool",
        "image": os.environ["SIM_IMAGE"],
        "command": list(command),
        "resources": {"limits": {"nvidia.com/gpu": gpus}},
        "volumeMounts": [{"name": key, "mountPath": path} for key, path in folders.items()],
    }
    spec = {
        "nodeName": node,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
        "volumes": [{"name": key, "hostPath": {"path": path}} for key, path in folders.items()],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
