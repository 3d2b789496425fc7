"""Reads what only the engine knows of its load."""

import asyncio
from collections.abc import Callable

import httpx

from llmscaler.engines.base import Engine, Fronted, Gauges
from llmscaler.sidecar.health import EngineHealth
from llmscaler.sidecar.traffic import Traffic
from llmscaler.sidecar.valve import Valve

INTERVAL_SECONDS = 1.0
TIMEOUT_SECONDS = 5.0


class GaugeReader:
    def __init__(
        self, engine: Engine, client: httpx.AsyncClient, traffic: Traffic, valve: Valve
    ) -> None:
        self.latest = Gauges()
        self._engine = engine
        self._client = client
        self._url = client.base_url.join("/metrics")
        if isinstance(engine, Fronted):
            self._url = engine.worker_url(client.base_url, "/metrics")
        self._traffic = traffic
        self._valve = valve

    async def run(self, health: EngineHealth, ranks: Callable[[], int | None]) -> None:
        while True:
            if not health.serving:
                self.latest = Gauges()
            # Each scrape is a line in the engine's log, and an idle engine has no news.
            elif self._traffic.in_flight or (self.latest.waiting, self.latest.kv_cache) != (0, 0):
                await self._read(ranks())
            await asyncio.sleep(INTERVAL_SECONDS)

    async def _read(self, ranks: int | None) -> None:
        try:
            reply = await self._client.get(self._url, timeout=TIMEOUT_SECONDS)
            self.latest = self._engine.gauges(reply.raise_for_status().text, ranks)
        except httpx.HTTPError:
            # The page is 503 during a resize, when the load stands still anyway.
            if not self._valve.unsteady:
                self.latest = Gauges()
