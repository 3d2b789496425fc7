"""For `llmscaler doctor`: whether the nodes' NVIDIA drivers can run the default images."""

from collections import defaultdict
from collections.abc import AsyncIterator

from llmscaler.api.base import Json
from llmscaler.cli.finding import Finding
from llmscaler.kube.client import Kube
from llmscaler.kube.kinds import NODES

CHECK = "NVIDIA driver"
# What CUDA 13 needs.
OLDEST_DRIVER = 580
# GPU Feature Discovery's label, and its older name.
LABELS = ("nvidia.com/cuda.driver-version.major", "nvidia.com/cuda.driver.major")


async def driver_findings(kube: Kube) -> AsyncIterator[Finding]:
    nodes, _ = await kube.list(NODES)
    by_driver: defaultdict[int | None, list[str]] = defaultdict(list)
    for node in filter(_has_nvidia_gpus, nodes):
        by_driver[_driver(node)].append(node["metadata"]["name"])
    for driver, found in by_driver.items():
        where = ", ".join(found[:3]) + f" and {len(found) - 3} more" * (len(found) > 3)
        needed = f"the default images need {OLDEST_DRIVER} or later"
        if driver is None:
            yield Finding("unknown", CHECK, f"no label {LABELS[0]} on {where}: {needed}")
        elif driver < OLDEST_DRIVER:
            advice = "upgrade it, use a CUDA 12 image, or set VLLM_ENABLE_CUDA_COMPATIBILITY=1"
            yield Finding("warn", CHECK, f"{driver} on {where}, but {needed}: {advice}")
        else:
            yield Finding("ok", CHECK, f"{driver} on {where}")


def _has_nvidia_gpus(node: Json) -> bool:
    offered = node.get("status", {}).get("allocatable", {})
    gpus = ("nvidia.com/gpu", "nvidia.com/mig-")
    return any(name.startswith(gpus) and count != "0" for name, count in offered.items())


def _driver(node: Json) -> int | None:
    labels = node["metadata"].get("labels", {})
    return next((int(labels[each]) for each in LABELS if labels.get(each, "").isdecimal()), None)
