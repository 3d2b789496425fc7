"""What the planner is told about a node."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from llmscaler.api.base import Json
from llmscaler.controller.cluster.cache import Cache
from llmscaler.controller.gpu.readers import GpuReaders
from llmscaler.state import leak_annotation
from llmscaler.state.world import Node

_NOT_READY = "node.kubernetes.io/not-ready"
# NoExecute only: Kubernetes withholds it when so many nodes fail that the fault is its own.
_LOST_TAINTS = ("node.kubernetes.io/unreachable", _NOT_READY)
_CORDON = "node.kubernetes.io/unschedulable"
_DEPARTURE_TAINTS = (
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    "cloud.google.com/impending-node-termination",
    "remediator.kubernetes.azure.com/unschedulable",
    "aws-node-termination-handler/*",
)


@dataclass(frozen=True)
class Nodes:
    _cache: Cache
    _readers: GpuReaders
    _max_tainted: int
    _departure_taints: Sequence[str] = ()

    def view(self, name: str, resource: str, tolerations: list[Json] | None = None) -> Node:
        """To a pod with these tolerations. None is a pod that can run nowhere else."""
        body = self._cache.node(name)
        if body is None:
            return Node(name, exists=False)
        sharing = body["metadata"].get("labels", {}).get("nvidia.com/gpu.sharing-strategy", "none")
        return Node(
            name=name,
            departing=tolerations is not None and self._departs(body, tolerations),
            not_ready=any(each["key"] == _NOT_READY for each in body["spec"].get("taints", [])),
            has_evidence=self._readers.source(name, resource) is not None,
            agent_problem=self._readers.agent_problem(name, resource),
            reading=self._readers.latest(name, resource),
            shares_gpus=sharing != "none" or resource.endswith(".shared"),
            tainted_for=frozenset(each.leak.device for each in leak_annotation.read(body)),
            is_tainted=leak_annotation.is_tainted(body),
            taint_refusal=self.taint_refusal(body),
        )

    def taint_refusal(self, node: Json) -> str | None:
        if not self._max_tainted:
            return "the chart's leakTaint.enabled is off"
        tainted = self._cache.tainted_nodes()
        if len(tainted) >= self._max_tainted and not leak_annotation.has_leaks(node):
            return f"{len(tainted)} nodes are tainted already, which is leakTaint.maxNodes"
        return None

    def _departs(self, node: Json, tolerations: list[Json]) -> bool:
        """Only if a replacement would land elsewhere, or we would replace pods without end."""
        patterns = (*_DEPARTURE_TAINTS, *self._departure_taints)
        taints = [{"key": _CORDON}] * bool(node["spec"].get("unschedulable"))
        for taint in node["spec"].get("taints", []):
            if taint["key"] in _LOST_TAINTS:
                # Its twin keeps new pods away: every pod tolerates this one for a while.
                taints += [{"key": taint["key"]}] * (taint["effect"] == "NoExecute")
            elif taint["effect"] != "PreferNoSchedule":
                taints += [taint] * any(fnmatchcase(taint["key"], each) for each in patterns)
        return any(not any(_tolerates(each, taint) for each in tolerations) for taint in taints)


def _tolerates(toleration: Json, taint: Json) -> bool:
    is_any_value = toleration.get("operator") == "Exists"
    return (
        toleration.get("key", taint["key"]) == taint["key"]
        and toleration.get("effect") in (None, taint.get("effect", "NoSchedule"))
        and (is_any_value or toleration.get("value") == taint.get("value"))
    )
