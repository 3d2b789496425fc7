"""Checks of each GPU node: what could confirm that a GPU is free, and its NVIDIA driver."""

from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.cli.doctor.base import CheckResult, Installation
from llmscaler.gpu import node_agent
from llmscaler.gpu.discovery import ExporterPods, choose_exporter, find_exporters
from llmscaler.gpu.settings import PRESETS
from llmscaler.kube.client import Kube
from llmscaler.kube.kinds import ANY_PODS, NODES, PODS
from llmscaler.kube.objects import is_ready
from llmscaler.state import leak_annotation

DRIVER_CHECK = "NVIDIA driver"
# What CUDA 13 needs.
OLDEST_DRIVER = 580
# GPU Feature Discovery's label, and its older name.
DRIVER_LABELS = ("nvidia.com/cuda.driver-version.major", "nvidia.com/cuda.driver.major")


async def check_sources(
    kube: Kube, installations: list[Installation] | None
) -> AsyncIterator[CheckResult]:
    if not installations:
        yield CheckResult("unknown", "GPU evidence", "the chart's settings were not found")
        return
    nodes, _ = await kube.list(NODES)
    for installation in installations:
        sources = await GpuSources.find(kube, installation)
        found = [(node, resource) for node in nodes for resource in sources.gpus_of(node)]
        for node, resource in found:
            yield sources.check(node, resource)
        if not found:
            yield CheckResult("warn", "GPU evidence", "no node offers a GPU now")
    for node in filter(leak_annotation.is_tainted, nodes):
        leaks = (f"{each.leak.device} by {each.leak.holder}" for each in leak_annotation.read(node))
        message = f"is tainted until these are freed: {'; '.join(leaks) or 'not on record'}"
        yield CheckResult("warn", f"node {node['metadata']['name']}", message)


@dataclass(frozen=True)
class GpuSources:
    installation: Installation
    # By node: whether it is ready.
    agents: dict[str, bool]
    exporters: ExporterPods

    @classmethod
    async def find(cls, kube: Kube, installation: Installation) -> "GpuSources":
        selector = f"{names.COMPONENT_LABEL}=node-agent"
        agents, _ = await kube.list(PODS, installation.namespace, selector)
        exporters = await find_exporters(
            installation.gpu_evidence, installation.watch_namespace, partial(kube.list, ANY_PODS)
        )
        ready = {pod["spec"].get("nodeName"): is_ready(pod) for pod in sorted(agents, key=is_ready)}
        return cls(installation, ready, exporters)

    def gpus_of(self, node: Json) -> list[str]:
        exporters = self.installation.gpu_evidence.exporters.values()
        vendors = (
            *(each["resourcePrefix"] for each in PRESETS.values()),
            *(each.resource_prefix for each in exporters),
        )
        offered = node.get("status", {}).get("allocatable", {})
        return [
            name for name, count in offered.items() if name.startswith(vendors) and count != "0"
        ]

    def check(self, node: Json, resource: str) -> CheckResult:
        name = node["metadata"]["name"]
        subject, gpus = f"node {name}", f"{node['status']['allocatable'][resource]} {resource}"
        agent = self.agents.get(name) if resource.startswith(node_agent.RESOURCES) else None
        if source := "the node agent" if agent else self._exporter(name, resource):
            return CheckResult("ok", subject, f"{gpus}, read by {source}")
        if agent is None:
            cause = "nothing can read them: set nodeAgent.enabled or gpuEvidence in the chart"
        else:
            cause = "its node agent is not ready: read that pod's log"
        return CheckResult("warn", subject, f"{gpus}, but verdicts will be Unverified, as {cause}")

    def _exporter(self, node: str, resource: str) -> str | None:
        settings, prometheus = self.installation.gpu_evidence, bool(self.installation.prometheus)
        choice = choose_exporter(settings, self.exporters, node, resource, prometheus=prometheus)
        if choice is None:
            return None
        if choice.pod:
            return f"the {choice.name} exporter {choice.pod.name}"
        return f"Prometheus, if it has the {choice.name} exporter's series"


async def check_drivers(kube: Kube) -> AsyncIterator[CheckResult]:
    nodes, _ = await kube.list(NODES)
    by_driver: defaultdict[int | None, list[str]] = defaultdict(list)
    for node in filter(_has_nvidia_gpus, nodes):
        by_driver[_driver(node)].append(node["metadata"]["name"])
    for driver, found in by_driver.items():
        where = ", ".join(found[:3]) + f" and {len(found) - 3} more" * (len(found) > 3)
        needed = f"the default images need {OLDEST_DRIVER} or later"
        if driver is None:
            yield CheckResult(
                "unknown", DRIVER_CHECK, f"no label {DRIVER_LABELS[0]} on {where}: {needed}"
            )
        elif driver < OLDEST_DRIVER:
            advice = "upgrade it, use a CUDA 12 image, or set VLLM_ENABLE_CUDA_COMPATIBILITY=1"
            yield CheckResult("warn", DRIVER_CHECK, f"{driver} on {where}, but {needed}: {advice}")
        else:
            yield CheckResult("ok", DRIVER_CHECK, f"{driver} on {where}")


def _has_nvidia_gpus(node: Json) -> bool:
    offered = node.get("status", {}).get("allocatable", {})
    gpus = ("nvidia.com/gpu", "nvidia.com/mig-")
    return any(name.startswith(gpus) and count != "0" for name, count in offered.items())


def _driver(node: Json) -> int | None:
    labels = node["metadata"].get("labels", {})
    return next(
        (int(labels[each]) for each in DRIVER_LABELS if labels.get(each, "").isdecimal()), None
    )
