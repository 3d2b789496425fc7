"""Runs in the image: ranks of one GPU each, placed in Ray as vLLM 0.33 places them."""

import json
import os
from pathlib import Path
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import (
    PlacementGroupSchedulingStrategy,
)

# Where each rank says that it runs, which owes nothing to Ray's state API.
WHEREABOUTS = Path("/tmp/ranks.json")


class DPMoEEngineCoreActor:
    def pod_ip(self) -> str:
        return os.environ["POD_IP"]


class Ranks:
    def __init__(self, size: int, local_size: int) -> None:
        ray.init()
        # An actor that never had a group must not be taken for one that has outlived its own.
        self._bystander = ray.remote(DPMoEEngineCoreActor).options(num_cpus=0).remote()
        ray.get(self._bystander.pod_ip.remote())
        self._ranks: list[tuple[Any, Any]] = []
        nodes = sorted(ray.nodes(), key=lambda node: "node:__internal_head__" in node["Resources"])
        places = [node["NodeManagerAddress"] for node in reversed(nodes) for _ in range(local_size)]
        for ip in places[:size]:
            self._add({f"node:{ip}": 0.001})
        self._report()

    def resize(self, size: int) -> None:
        while len(self._ranks) < size:
            self._add({})
        while len(self._ranks) > size:
            group, _ = self._ranks.pop()
            ray.util.remove_placement_group(group)
        self._report()

    def capacity(self) -> dict[str, object]:
        free = [node.get("GPU", 0.0) for node in available_resources_per_node().values()]
        return {
            "data_parallel_size": len(self._ranks),
            "tensor_parallel_size": 1,
            "used_gpus": ray.cluster_resources()["GPU"] - sum(free),
            "nodes": [{"available_gpus": gpus} for gpus in free],
        }

    def _add(self, pin: dict[str, float]) -> None:
        group = ray.util.placement_group(
            name=f"dp_rank_{len(self._ranks)}",
            strategy="STRICT_PACK",
            bundles=[{"GPU": 1.0, **pin}, {"CPU": 1.0, **pin}],
        )
        where = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=1)
        actor = ray.remote(DPMoEEngineCoreActor).options(scheduling_strategy=where).remote()
        self._ranks.append((group, actor))

    def _report(self) -> None:
        ips = ray.get([actor.pod_ip.remote() for _, actor in self._ranks])
        WHEREABOUTS.write_text(json.dumps(ips))
