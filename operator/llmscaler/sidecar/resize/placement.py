"""Keeps track of where the runtime has put an engine's ranks, and of which have died."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

import httpx

from llmscaler.api.sidecar import Placement
from llmscaler.engines.base import EngineError
from llmscaler.engines.runtimes.base import Runtime
from llmscaler.sidecar.health.probe import EngineHealth

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
# Listing workers is what costs a runtime the most.
LOOK_SECONDS = 3.0


class PlacementReader:
    def __init__(self, runtime: Runtime, api: httpx.AsyncClient) -> None:
        self.latest: Placement | None = None
        # Set once the placement of a serving engine has been unknown for a while.
        self.problem: str | None = None
        self.runtime = runtime
        self._api = api
        self._last_sure = time.monotonic()

    async def read(self, *, serving: bool, resizing: bool = False) -> None:
        # Only a removal can leave a worker behind.
        may_linger = resizing or self.latest is None or bool(self.latest.lingering_ips)
        try:
            self.latest = await self.runtime.read_placement(self._api, lingering=may_linger)
        except EngineError as error:
            if self.latest:
                log.warning("%s", error)
            self.latest = None
            if time.monotonic() - self._last_sure > TIMEOUT_SECONDS:
                self.problem = str(error)
        if self.latest or not serving:
            self._last_sure, self.problem = time.monotonic(), None

    async def watch_workers(
        self, health: EngineHealth, report: Callable[[Mapping[int, str]], None]
    ) -> None:
        """Reports each rank that has lost a process. vLLM does not notice: its requests hang."""
        before: Mapping[int, str] = {}
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            try:
                # Not only once it serves: beside a restarted sidecar, a dead engine never will.
                is_up = health.port_is_open
                found = await self.runtime.read_dead_ranks(self._api) if is_up else {}
            except EngineError as error:
                log.debug("%s", error)
                continue
            # Seen twice: an engine that notices a death exits, and is restarted in its pod.
            report({rank: death for rank, death in found.items() if rank in before})
            before = found
