"""Reads what only the engine knows of its load."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

import httpx

from llmscaler.engines.base import Engine, Gauges, HasFrontend
from llmscaler.sidecar.health.probe import EngineHealth
from llmscaler.sidecar.proxy.queue import RequestQueue
from llmscaler.sidecar.proxy.tracker import RequestTracker

INTERVAL_SECONDS = 1.0
# While balancers wait for what a reading would tell.
SHORTEST_INTERVAL_SECONDS = 0.15
TIMEOUT_SECONDS = 5.0
# Work that outlives its request shows in the gauges only after its first step.
BACKGROUND_SHOWS_SECONDS = 5.0
# An engine that answers this many probes at once, with no token between them, has no other work.
STALE_AFTER_PROBES = 2


class Scraper:
    def __init__(
        self,
        engine: Engine,
        client: httpx.AsyncClient,
        tracker: RequestTracker,
        queue: RequestQueue,
        unresponsive_seconds: float,
    ) -> None:
        self.latest = Gauges()
        # Given each reading, or None for one that failed, and when it was asked for.
        self.on_reading: Callable[[Gauges | None, float], None] = lambda gauges, asked_at: None
        self.on_look: Callable[[], None] = lambda: None
        self._engine = engine
        self._client = client
        self._url = client.base_url.join("/metrics")
        if isinstance(engine, HasFrontend):
            self._url = engine.worker_url(client.base_url, "/metrics")
        self._tracker = tracker
        self._queue = queue
        self.unresponsive_seconds = unresponsive_seconds
        self._read_at = math.inf
        self._moved_at = self._asked_at = -math.inf
        self._is_wanted = asyncio.Event()
        self._prompt_probes = 0
        # Whether `latest` is the engine's own answer, even if that is to have no gauges.
        self._has_answered = False

    async def run(self, health: EngineHealth, ranks: Callable[[], int | None]) -> None:
        try:
            while True:
                began = self._asked_at = time.monotonic()
                self._is_wanted.clear()
                if not health.serving:
                    self.latest, self._has_answered = Gauges(), False
                    self._tracker.note_background(0)
                elif self._engine.has_gauges and self._may_have_news():
                    was_read = await self._read(ranks())
                    self._count_background(began, self.latest if was_read else Gauges())
                    self.on_reading(self.latest if self._has_answered else None, began)
                self._read_at = began
                self.on_look()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._is_wanted.wait(), INTERVAL_SECONDS)
        finally:
            # Nothing must wait for a reading that will not come.
            self._read_at, self._tracker.background = math.inf, 0

    def shows_no_background_work(self) -> bool:
        """By a reading from after the last response. If there is none yet, one is taken at once."""
        if self._tracker.background:
            return False
        if is_outdated := self._read_at < self._tracker.last_forwarded:
            self._is_wanted.set()
        return not is_outdated

    def hurry(self) -> None:
        if time.monotonic() - self._asked_at >= SHORTEST_INTERVAL_SECONDS:
            self._is_wanted.set()

    def note_probe(self, *, is_prompt: bool) -> None:
        """A gauge can freeze at a high value after its requests are gone."""
        if self._tracker.background:
            self._prompt_probes = self._prompt_probes + 1 if is_prompt else 0

    def _may_have_news(self) -> bool:
        """Each scrape is a line in the engine's log, and an idle engine has none."""
        may_show_load = self.latest.waiting or self.latest.kv_cache or not self._has_answered
        return bool(may_show_load or self._tracker.in_flight or self._may_work_in_background())

    def _may_work_in_background(self) -> bool:
        tracker = self._tracker
        is_recent = time.monotonic() - tracker.last_forwarded < BACKGROUND_SHOWS_SECONDS
        # A drain looks in any case: the work may be older than this sidecar.
        return bool(tracker.background) or is_recent or tracker.moving_clients

    def _count_background(self, read_at: float, gauges: Gauges) -> None:
        tracker, count = self._tracker, 0
        stood_still = read_at - max(self._moved_at, tracker.last_forwarded)
        is_stale = (
            self._prompt_probes >= STALE_AFTER_PROBES or stood_still > self.unresponsive_seconds
        )
        if tracker.in_flight or tracker.last_forwarded > read_at:
            self._prompt_probes = 0
        elif self._may_work_in_background() and not is_stale:
            # Unknown is not zero.
            count = (
                tracker.background
                if gauges.running is None
                else gauges.running + (gauges.waiting or 0)
            )
        tracker.note_background(count)

    async def _read(self, ranks: int | None) -> bool:
        self._has_answered = False
        try:
            response = await self._client.get(self._url, timeout=TIMEOUT_SECONDS)
            self._has_answered = not response.is_server_error
            before = self.latest.tokens
            self.latest = self._engine.gauges(response.raise_for_status().text, ranks)
            if self.latest.tokens != before:
                self._moved_at = time.monotonic()
        except httpx.HTTPError:
            # The page is 503 during a resize, when the load stands still anyway.
            if not self._queue.resizing:
                self.latest = Gauges()
            return False
        return True
