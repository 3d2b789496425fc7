"""When a pod's node counts as going away."""

from unittest.mock import Mock

import pytest

from llmscaler.controller.cluster.cache import Cache
from llmscaler.controller.gpu.nodes import Nodes

KARPENTER = "karpenter.sh/disrupted"
UNREACHABLE = "node.kubernetes.io/unreachable"


@pytest.mark.parametrize(
    ("key", "effect", "toleration", "departs"),
    [
        ("cloud.google.com/impending-node-termination", "NoSchedule", None, True),
        ("aws-node-termination-handler/spot-itn", "NoSchedule", None, True),
        ("example.com/leaving-soon", "NoSchedule", None, True),
        ("example.com/gpu", "NoSchedule", None, False),
        (KARPENTER, "PreferNoSchedule", None, False),
        (KARPENTER, "NoSchedule", {"operator": "Exists"}, False),
        (KARPENTER, "NoSchedule", {"operator": "Exists", "key": KARPENTER}, False),
        (KARPENTER, "NoSchedule", {"operator": "Exists", "effect": "NoExecute"}, True),
        (KARPENTER, "NoSchedule", {"key": KARPENTER, "value": "other"}, True),
        (UNREACHABLE, "NoExecute", {"operator": "Exists", "effect": "NoExecute"}, True),
        (UNREACHABLE, "NoSchedule", None, False),
    ],
)
def test_only_if_a_replacement_would_land_elsewhere(key, effect, toleration, departs):
    cache, taints = Cache("llmscaler"), [{"key": key, "effect": effect}]
    cache.nodes.put({"metadata": {"name": "n", "resourceVersion": "1"}, "spec": {"taints": taints}})
    nodes = Nodes(cache, Mock(), 0, ["example.com/leaving-*"])
    assert nodes.view("n", "gpu", [toleration] if toleration else []).departing == departs
    assert not nodes.view("n", "gpu", None).departing
