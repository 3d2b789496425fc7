"""For `llmscaler doctor`: what could confirm, on each node, that a GPU is free."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from pydantic import Field

from llmscaler.api import names
from llmscaler.api.base import Json, Model
from llmscaler.cli.finding import Finding
from llmscaler.gpu import node_agent
from llmscaler.gpu.discovery import ExporterPods, choose_exporter, find_exporters
from llmscaler.gpu.settings import PRESETS, EvidenceSettings
from llmscaler.kube.client import Kube
from llmscaler.kube.kinds import ANY_PODS, NODES, PODS
from llmscaler.kube.objects import is_ready
from llmscaler.state import leak_annotation


class Installation(Model):
    """The part of an operator's settings that matters here, whichever release wrote them."""

    namespace: str
    name: str = "llmscaler"
    watch_namespace: str | None = None
    pods: Json = Field(default_factory=dict)
    prometheus: Json | None = None
    gpu_evidence: EvidenceSettings = Field(default_factory=EvidenceSettings)


async def gpu_findings(
    kube: Kube, installations: list[Installation] | None
) -> AsyncIterator[Finding]:
    if not installations:
        yield Finding("unknown", "GPU evidence", "the chart's settings were not found")
        return
    nodes, _ = await kube.list(NODES)
    for installation in installations:
        sources = await Sources.find(kube, installation)
        found = [(node, resource) for node in nodes for resource in sources.gpus_of(node)]
        for node, resource in found:
            yield sources.finding(node, resource)
        if not found:
            yield Finding("warn", "GPU evidence", "no node offers a GPU now")
    for node in filter(leak_annotation.is_tainted, nodes):
        leaks = (f"{each.leak.device} by {each.leak.holder}" for each in leak_annotation.read(node))
        message = f"is tainted until these are freed: {'; '.join(leaks) or 'not on record'}"
        yield Finding("warn", f"node {node['metadata']['name']}", message)


@dataclass(frozen=True)
class Sources:
    installation: Installation
    # By node: whether it is ready.
    agents: dict[str, bool]
    exporters: ExporterPods

    @classmethod
    async def find(cls, kube: Kube, installation: Installation) -> "Sources":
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

    def finding(self, node: Json, resource: str) -> Finding:
        name = node["metadata"]["name"]
        check, gpus = f"node {name}", f"{node['status']['allocatable'][resource]} {resource}"
        agent = self.agents.get(name) if resource.startswith(node_agent.RESOURCES) else None
        if source := "the node agent" if agent else self._exporter(name, resource):
            return Finding("ok", check, f"{gpus}, read by {source}")
        if agent is None:
            cause = "nothing can read them: set nodeAgent.enabled or gpuEvidence in the chart"
        else:
            cause = "its node agent is not ready: read that pod's log"
        return Finding("warn", check, f"{gpus}, but verdicts will be Unverified, as {cause}")

    def _exporter(self, node: str, resource: str) -> str | None:
        settings, prometheus = self.installation.gpu_evidence, bool(self.installation.prometheus)
        choice = choose_exporter(settings, self.exporters, node, resource, prometheus=prometheus)
        if choice is None:
            return None
        if choice.pod:
            return f"the {choice.name} exporter {choice.pod.name}"
        return f"Prometheus, if it has the {choice.name} exporter's series"
