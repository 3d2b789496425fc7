"""What the planner is told about a node."""

from dataclasses import dataclass

from llmscaler.api.base import Json
from llmscaler.controller.cluster.cache import Cache
from llmscaler.controller.gpu.readers import GpuReaders
from llmscaler.state import leak_annotation
from llmscaler.state.world import Node

_NOT_READY = "node.kubernetes.io/not-ready"
_DEPARTURE_TAINTS = {
    ("ToBeDeletedByClusterAutoscaler", "NoSchedule"),
    ("karpenter.sh/disrupted", "NoSchedule"),
    # NoExecute only: Kubernetes withholds it when so many nodes fail that the fault is its own.
    ("node.kubernetes.io/unreachable", "NoExecute"),
    (_NOT_READY, "NoExecute"),
}


@dataclass(frozen=True)
class Nodes:
    _cache: Cache
    _readers: GpuReaders
    _max_tainted: int

    def view(self, name: str, resource: str, can_move: bool = False) -> Node:
        body = self._cache.node(name)
        if body is None:
            return Node(name, exists=False)
        sharing = body["metadata"].get("labels", {}).get("nvidia.com/gpu.sharing-strategy", "none")
        return Node(
            name=name,
            departing=can_move and _departs(body),
            not_ready=any(each["key"] == _NOT_READY for each in body["spec"].get("taints", [])),
            has_evidence=self._readers.source(name, resource) is not None,
            reading=self._readers.latest(name, resource),
            shares_gpus=sharing != "none" or resource.endswith(".shared"),
            tainted_for=frozenset(each.leak.device for each in leak_annotation.read(body)),
            taint_refusal=self.taint_refusal(body),
        )

    def taint_refusal(self, node: Json) -> str | None:
        if not self._max_tainted:
            return "the chart's leakTaint.enabled is off"
        tainted = self._cache.tainted_nodes()
        if len(tainted) >= self._max_tainted and not leak_annotation.is_tainted(node):
            return f"{len(tainted)} nodes are tainted already, which is leakTaint.maxNodes"
        return None


def _departs(node: Json) -> bool:
    taints = {(taint["key"], taint["effect"]) for taint in node["spec"].get("taints", [])}
    return bool(node["spec"].get("unschedulable") or taints & _DEPARTURE_TAINTS)
