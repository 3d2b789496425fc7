"""Reads nodes' GPUs beside the loop, so that a slow node holds up no reconcile."""

import asyncio
from datetime import UTC, datetime

import httpx

from llmscaler.api.signing import Signer
from llmscaler.controller.cache import Cache
from llmscaler.gpu.base import Source
from llmscaler.gpu.node_agent import NodeAgent
from llmscaler.plan.world import Reading

MIN_INTERVAL_SECONDS = 0.25


class Evidence:
    def __init__(
        self, cache: Cache, client: httpx.AsyncClient, signer: Signer, tasks: asyncio.TaskGroup
    ) -> None:
        self._cache = cache
        self._client = client
        self._signer = signer
        self._tasks = tasks
        self._readings: dict[str, Reading] = {}
        self._under_way: set[str] = set()

    def source(self, node: str) -> Source | None:
        if agent := self._cache.node_agent(node):
            ip = agent.get("status", {}).get("podIP")
            return NodeAgent(self._client, self._signer, agent["metadata"]["uid"], ip)
        return None

    def latest(self, node: str) -> Reading | None:
        return self._readings.get(node)

    def refresh(self, node: str) -> None:
        if node not in self._under_way and (source := self.source(node)):
            self._under_way.add(node)
            self._tasks.create_task(self._read(node, source))

    async def _read(self, node: str, source: Source) -> None:
        if last := self._readings.get(node):
            age = (datetime.now(UTC) - last.asked_at).total_seconds()
            await asyncio.sleep(MIN_INTERVAL_SECONDS - min(max(age, 0), MIN_INTERVAL_SECONDS))
        asked_at = datetime.now(UTC)
        reading = Reading(await source.read(), asked_at)
        exists = self._cache.nodes.get
        self._readings = {name: old for name, old in self._readings.items() if exists(("", name))}
        self._readings[node] = reading
        self._under_way.discard(node)
        self._cache.wake_node(node)
