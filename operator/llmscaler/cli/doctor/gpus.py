"""Checks of each GPU node: what could confirm that a GPU is free, and its NVIDIA driver."""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from pydantic import ValidationError

from llmscaler.api import dra, gpus, names
from llmscaler.api.base import Json
from llmscaler.api.gpus import AgentHealth
from llmscaler.cli.doctor.base import CheckResult, Installation
from llmscaler.common.prometheus_text import samples
from llmscaler.gpu.discovery import ExporterChoice, ExporterPods, choose_exporter, find_exporters
from llmscaler.gpu.settings import PRESETS
from llmscaler.kube.client import Kube, KubeError, or_none
from llmscaler.kube.kinds import ANY_PODS, NODES, PODS, RESOURCE_SLICES, RUNTIME_CLASSES
from llmscaler.kube.objects import is_ready
from llmscaler.state import leak_annotation
from llmscaler.state.pod_errors import problem_of

NODES_AT_ONCE, READ_SECONDS = 16, 20
# By what a node's labels, version or provider hold. The first that fits counts.
PRESET_SIGNS = {
    "openshift": "node.openshift.io/",
    "gpu-operator": "nvidia.com/gpu.deploy.container-toolkit",
    "gke": "cloud.google.com/gke-",
    "k3s": "+k3s",
    "eks": "aws://",
}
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
    claimable, turns = await _claimable(kube), asyncio.Semaphore(NODES_AT_ONCE)

    async def check(sources: GpuSources, node: Json, resource: str, offer: str) -> CheckResult:
        async with turns:
            return await sources.check(node, resource, offer)

    for installation in installations:
        sources = await GpuSources.find(kube, installation)
        checks = [
            check(sources, node, resource, offer)
            for node in nodes
            for resource, offer in sources.gpus_of(node, claimable).items()
        ]
        for result in await asyncio.gather(*checks):
            yield result
        if not checks:
            yield CheckResult("warn", "GPU evidence", "no node offers a GPU now")
    for node in filter(leak_annotation.has_leaks, nodes):
        leaks = (f"{each.leak.device} by {each.leak.holder}" for each in leak_annotation.read(node))
        what = "is tainted" if leak_annotation.is_tainted(node) else "has tainted GPUs"
        message = f"{what} until these are freed: {'; '.join(leaks) or 'not on record'}"
        yield CheckResult("warn", f"node {node['metadata']['name']}", message)


async def _claimable(kube: Kube) -> Counter[tuple[str, str]]:
    """How many GPUs each DRA driver offers, by node and driver."""
    counts: Counter[tuple[str, str]] = Counter()
    try:
        slices, _ = await kube.list(RESOURCE_SLICES)
    except KubeError:
        return counts
    for spec in (each["spec"] for each in slices if dra.is_gpu_driver(each["spec"]["driver"])):
        counts[spec.get("nodeName"), spec["driver"]] += len(spec.get("devices", []))
    return counts


class UnreadableError(Exception):
    """A source gives no reading of a node's GPUs."""


@dataclass(frozen=True)
class GpuSources:
    kube: Kube
    installation: Installation
    # By node.
    agents: dict[str, Json]
    exporters: ExporterPods

    @classmethod
    async def find(cls, kube: Kube, installation: Installation) -> "GpuSources":
        selector = f"{names.COMPONENT_LABEL}=node-agent"
        agents, _ = await kube.list(PODS, installation.namespace, selector)
        exporters = await find_exporters(
            installation.gpu_evidence, installation.watch_namespace, partial(kube.list, ANY_PODS)
        )
        by_node = {pod["spec"].get("nodeName"): pod for pod in sorted(agents, key=is_ready)}
        return cls(kube, installation, by_node, exporters)

    def gpus_of(self, node: Json, claimable: Counter[tuple[str, str]]) -> dict[str, str]:
        """What it offers, by the resource that selects the source."""
        exporters = self.installation.gpu_evidence.exporters.values()
        vendors = (
            *(each["resourcePrefix"] for each in PRESETS.values()),
            *(each.resource_prefix for each in exporters),
        )
        by_claim = {
            f"{driver.removeprefix('gpu.')}/gpu": f"{count} of {driver}"
            for (name, driver), count in claimable.items()
            if name == node["metadata"]["name"]
        }
        offered = node.get("status", {}).get("allocatable", {})
        offers = by_claim | {name: f"{n} {name}" for name, n in offered.items() if n != "0"}
        return {name: offer for name, offer in offers.items() if name.startswith(vendors)}

    async def check(self, node: Json, resource: str, offer: str) -> CheckResult:
        name, causes = node["metadata"]["name"], list[str]()
        subject, prometheus = f"node {name}", bool(self.installation.prometheus)
        settings = self.installation.gpu_evidence
        reads = []
        if resource.startswith(gpus.RESOURCE_PREFIX) and name in self.agents:
            reads.append(partial(self._read_agent, node))
        if choice := choose_exporter(
            settings, self.exporters, name, resource, prometheus=prometheus
        ):
            reads.append(partial(self._read_exporter, choice))
        for read in reads:
            try:
                source = await read()
            except UnreadableError as error:
                causes.append(str(error))
            except KubeError as error:
                message = "; ".join([f"{offer}, not read from here: {error}", *causes])
                return CheckResult("warn" if causes else "unknown", subject, message)
            else:
                message = "; ".join([f"{offer}, read by {source}", *causes])
                return CheckResult("warn" if causes else "ok", subject, message)
        if not reads:
            is_nvidia = resource.startswith(gpus.RESOURCE_PREFIX)
            value = await self._preset_for(node) if is_nvidia else "gpuEvidence.exporters"
            causes.append(f"nothing can read them: set {value} in the chart")
        message = f"{offer}, but verdicts will be Unverified, as {'; '.join(causes)}"
        return CheckResult("warn", subject, message)

    async def _read_agent(self, node: Json) -> str:
        agent = self.agents[node["metadata"]["name"]]
        where = agent["metadata"]["namespace"], agent["metadata"]["name"]
        try:
            page = await self._page(*where, names.NODE_AGENT_PORT, gpus.HEALTH_PATH)
            health = AgentHealth.model_validate_json(page)
        except (UnreadableError, ValidationError) as error:
            problem = problem_of(agent.get("status", {}), agent["spec"])
            health = AgentHealth(
                readable_gpus=0, problem=problem.message if problem else str(error)
            )
        if health.readable_gpus:
            return "the node agent"
        value = await self._preset_for(node) if health.kubelet_answers else "nodeAgent.kubeletRoot"
        cause = health.problem or "NVML lists no GPU"
        raise UnreadableError(f"its node agent is not ready ({cause}): set {value} in the chart")

    async def _read_exporter(self, choice: ExporterChoice) -> str:
        if (pod := choice.pod) is None:
            raise KubeError(f"only the operator asks Prometheus for the {choice.name} exporter")
        page = await self._page(pod.namespace, pod.name, choice.exporter.port, "/metrics")
        source = f"the {choice.name} exporter {pod.name}"
        if not any(samples(page, name) for name in choice.exporter.metrics):
            value = f"gpuEvidence.exporters.{choice.name}.metrics"
            raise UnreadableError(f"{source} has no {choice.exporter.metrics[0]}: see {value}")
        return source

    async def _page(self, namespace: str, pod: str, port: int, path: str) -> str:
        try:
            async with asyncio.timeout(READ_SECONDS):
                lines = self.kube.lines(f"{PODS.path(namespace, f'{pod}:{port}')}/proxy{path}")
                return b"\n".join([line async for line in lines]).decode(errors="replace")
        except TimeoutError:
            raise KubeError(f"the API server does not reach port {port} of {pod}") from None
        except KubeError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                raise
            raise UnreadableError(f"{pod} does not answer: {error}") from error

    async def _preset_for(self, node: Json) -> str:
        version = node.get("status", {}).get("nodeInfo", {}).get("kubeletVersion")
        facts = json.dumps([node["metadata"].get("labels"), node.get("spec"), version])
        preset = next((name for name, sign in PRESET_SIGNS.items() if sign in facts), None)
        if preset is None:
            has_agent = node["metadata"]["name"] in self.agents
            return "nodeAgent.preset or runtimeClassName" if has_agent else "nodeAgent.enabled"
        # Its NRI plugin removes that class.
        if preset == "gpu-operator" and not await self._has_runtime_class():
            preset = "gpu-operator-nri"
        return f"nodeAgent.preset={preset}"

    async def _has_runtime_class(self) -> bool:
        try:
            return bool(await or_none(self.kube.get(RUNTIME_CLASSES, None, "nvidia")))
        except KubeError:
            return True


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
    kinds = ("nvidia.com/gpu", "nvidia.com/mig-")
    return any(name.startswith(kinds) and count != "0" for name, count in offered.items())


def _driver(node: Json) -> int | None:
    labels = node["metadata"].get("labels", {})
    return next(
        (int(labels[each]) for each in DRIVER_LABELS if labels.get(each, "").isdecimal()), None
    )
