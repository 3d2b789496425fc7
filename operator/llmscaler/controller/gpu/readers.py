"""Chooses each node's best source, and reads it beside the loop so that it holds up nothing."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial

import httpx

from llmscaler.api.base import Json
from llmscaler.api.gpus import RESOURCE_PREFIX, GpuReport
from llmscaler.api.signing import Signer
from llmscaler.controller.cluster.cache import Cache
from llmscaler.gpu import node_agent
from llmscaler.gpu.base import GpuSource
from llmscaler.gpu.discovery import ExporterPods, choose_exporter, find_exporters
from llmscaler.gpu.exporter import ExporterPod
from llmscaler.gpu.prometheus import ExporterInPrometheus
from llmscaler.gpu.settings import EvidenceSettings
from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.kinds import ANY_PODS
from llmscaler.kube.objects import is_ready, unready_since
from llmscaler.promql import Prometheus
from llmscaler.state.world import GpuSample

log = logging.getLogger(__name__)

DISCOVER_EVERY_SECONDS = 20
AGENT_BACKOFF_SECONDS = 60
AGENT_START = timedelta(seconds=30)


@dataclass
class GpuReaders:
    settings: EvidenceSettings
    cache: Cache
    client: httpx.AsyncClient
    prometheus: Prometheus | None
    signer: Signer
    tasks: asyncio.TaskGroup

    _exporter_pods: ExporterPods = field(default_factory=dict)
    _agent_backoff_until: dict[str, float] = field(default_factory=dict)
    # By node: the UID of its agent, and why that has said that it can read nothing.
    _blind_agents: dict[str, tuple[str, str]] = field(default_factory=dict)
    # By node and resource.
    _readings: dict[tuple[str, str], GpuSample] = field(default_factory=dict)
    _in_flight: set[tuple[str, str]] = field(default_factory=set)

    def source(self, node: str, resource: str) -> GpuSource | None:
        agent = None if self.agent_problem(node, resource) else self._agent(node, resource)
        # An agent that has only just failed is still worth waiting for, if there is nothing else.
        failed_lately = time.monotonic() < self._agent_backoff_until.get(node, 0)
        works = agent and is_ready(agent) and not failed_lately
        other = None if works else self._exporter(node, resource)
        if other or agent is None:
            return other
        ip = agent.get("status", {}).get("podIP")
        return node_agent.NodeAgent(self.client, self.signer, agent["metadata"]["uid"], ip)

    def agent_problem(self, node: str, resource: str) -> str | None:
        """Why no pod should be held for the node's agent."""
        if (agent := self._agent(node, resource)) is None or is_ready(agent):
            return None
        uid, cause = self._blind_agents.get(node, (None, ""))
        if uid == agent["metadata"]["uid"]:
            return f"its node agent is not ready: {cause}"
        is_starting = datetime.now(UTC) - unready_since(agent) < AGENT_START
        return None if is_starting else "its node agent is not ready: run `kubectl llm doctor`"

    def latest(self, node: str, resource: str) -> GpuSample | None:
        return self._readings.get((node, resource))

    def refresh(self, node: str, resource: str) -> None:
        if (node, resource) not in self._in_flight and (source := self.source(node, resource)):
            self._in_flight.add((node, resource))
            self.tasks.create_task(self._read(node, resource, source))

    async def keep_discovering(self, kube: Kube) -> None:
        while True:
            await asyncio.sleep(DISCOVER_EVERY_SECONDS)
            await self.discover(kube)
            exists = self.cache.node
            self._readings = {k: each for k, each in self._readings.items() if exists(k[0])}
            self._blind_agents = {k: each for k, each in self._blind_agents.items() if exists(k)}

    async def discover(self, kube: Kube) -> None:
        watched = self.cache.watched_namespace
        try:
            found = await find_exporters(
                self.settings, watched, partial(kube.list, ANY_PODS, from_cache=True)
            )
        except KubeError as error:
            log.warning("cannot look for GPU exporters: %s", error)
            return
        changed = found.items() ^ self._exporter_pods.items()
        self._exporter_pods = found
        for node in {node for (_, node), _ in changed}:
            self.cache.wake_node(node)

    def _agent(self, node: str, resource: str) -> Json | None:
        return self.cache.node_agent(node) if resource.startswith(RESOURCE_PREFIX) else None

    def _exporter(self, node: str, resource: str) -> GpuSource | None:
        choice = choose_exporter(
            self.settings, self._exporter_pods, node, resource, prometheus=bool(self.prometheus)
        )
        if choice and choice.pod:
            return ExporterPod(self.client, choice.exporter, choice.pod.ip)
        if choice and self.prometheus:
            return ExporterInPrometheus(self.prometheus, choice.exporter, node)
        return None

    async def _read(self, node: str, resource: str, source: GpuSource) -> None:
        if last := self.latest(node, resource):
            age = (datetime.now(UTC) - last.asked_at).total_seconds()
            await asyncio.sleep(max(source.min_interval_seconds - max(age, 0), 0))
        asked_at = datetime.now(UTC)
        try:
            report = await source.read()
        except Exception as error:
            # What one node says must not end the operator.
            log.exception("cannot read the GPUs of %s", node)
            report = GpuReport(error=f"its source could not be read: {type(error).__name__}")
        if isinstance(source, node_agent.NodeAgent):
            self._blind_agents.pop(node, None)
            if report.error:
                self._agent_backoff_until[node] = time.monotonic() + AGENT_BACKOFF_SECONDS
            if report.error and report.is_blind:
                self._blind_agents[node] = source.pod_uid, report.error
        self._readings[node, resource] = GpuSample(report, asked_at)
        self._in_flight.discard((node, resource))
        self.cache.wake_node(node)
