"""Taints a node or one device for a leak, and lifts the taint on a clean reading.

It goes by the node alone, since the deployment that leaked may be long gone.
"""

import asyncio
import logging
from collections.abc import Sequence
from datetime import UTC, datetime

from llmscaler.api.base import Json
from llmscaler.api.status import Leak
from llmscaler.controller.cluster.cache import Cache
from llmscaler.controller.gpu.nodes import Nodes
from llmscaler.controller.gpu.readers import GpuReaders
from llmscaler.kube import device_taints
from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.kinds import NODES
from llmscaler.kube.store import Key
from llmscaler.plan.gpu.release import is_covered, is_freed, is_fresh
from llmscaler.state import leak_annotation
from llmscaler.state.leak_annotation import Entry
from llmscaler.state.world import Node

log = logging.getLogger(__name__)

POLL_SECONDS = 2


def is_over(entry: Entry, node: Node) -> bool:
    """A GPU that another pod has taken will not read clean for as long as that pod lives."""
    covered = is_fresh(node, entry.since) and is_covered(entry.leak, entry.pod, node)
    return covered or is_freed(entry.leak, node, entry.since)


class LeakTaints:
    def __init__(self, kube: Kube, cache: Cache, readers: GpuReaders, nodes: Nodes) -> None:
        self._kube = kube
        self._cache = cache
        self._readers = readers
        self._nodes = nodes
        # Deployments are reconciled side by side, and two could each take the last place.
        self._lock = asyncio.Lock()

    async def taint(self, name: str, leaks: Sequence[Leak], leaker: str, owner: Key) -> None:
        async with self._lock:
            node = self._cache.node(name)
            if node is None or self._nodes.taint_refusal(node):
                return
            now = datetime.now(UTC)
            added = [
                Entry(
                    leak=each,
                    namespace=owner[0],
                    deployment=owner[1],
                    pod=leaker,
                    since=now,
                    rule=await self._taint_device(node, each),
                )
                for each in leaks
            ]
            by_device = {each.leak.device: each for each in [*leak_annotation.read(node), *added]}
            await self._write(node, list(by_device.values()))

    async def keep_lifting(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            for node in self._cache.tainted_nodes():
                try:
                    await self._lift_cleared(node)
                except KubeError as error:
                    log.warning("cannot lift the taint of %s: %s", node["metadata"]["name"], error)

    async def _taint_device(self, node: Json, leak: Leak) -> str | None:
        device = leak.claimed_as
        return await device_taints.add(self._kube, node, device) if device else None

    async def _lift_cleared(self, node: Json) -> None:
        name, entries = node["metadata"]["name"], leak_annotation.read(node)
        remaining = [
            each
            for each in entries
            if not is_over(each, self._nodes.view(name, each.leak.resource))
        ]
        for each in remaining:
            self._readers.refresh(name, each.leak.resource)
        if remaining != entries:
            for each in entries:
                if each.rule and each not in remaining:
                    await device_taints.remove(self._kube, each.rule)
            await self._write(node, remaining)
            log.info(
                "%s: %d of its leaked GPUs are free or taken", name, len(entries) - len(remaining)
            )

    async def _write(self, node: Json, entries: list[Entry]) -> None:
        patched = await self._kube.patch(NODES, node, leak_annotation.patch(node, entries))
        self._cache.nodes.put(patched)
