"""Keeps track of where Ray has put an elastic engine's ranks."""

import logging
import time

import httpx

from llmscaler.api.sidecar import Placement
from llmscaler.engines import ray
from llmscaler.engines.base import EngineError

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 30


class PlacementReader:
    def __init__(self, dashboard: httpx.AsyncClient) -> None:
        self.latest: Placement | None = None
        # Set once the placement of a serving engine has been unknown for a while.
        self.problem: str | None = None
        self._dashboard = dashboard
        self._last_sure = time.monotonic()

    async def look(self, *, serving: bool, resizing: bool = False) -> None:
        # Listing actors costs Ray the most, and only a removal can leave one behind.
        may_linger = resizing or self.latest is None or bool(self.latest.lingering_ips)
        try:
            self.latest = await ray.read_placement(self._dashboard, lingering=may_linger)
        except EngineError as error:
            if self.latest:
                log.warning("%s", error)
            self.latest = None
            if time.monotonic() - self._last_sure > PATIENCE_SECONDS:
                self.problem = str(error)
        if self.latest or not serving:
            self._last_sure, self.problem = time.monotonic(), None
