"""Notices a dead engine behind a live API: /health stays 200 with the engine's core frozen."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from llmscaler.engines.base import EngineError
from llmscaler.sidecar.gauges import GaugeReader
from llmscaler.sidecar.health import EngineHealth
from llmscaler.sidecar.traffic import Traffic
from llmscaler.tasks import in_background

TICK_SECONDS = 1.0
# In ticks with no progress. The gap between the last two exceeds the first, so when one engine
# is unresponsive, every other that froze with it is already a suspect.
PROBE_AFTER = 6
SUSPECT_AFTER = 12
UNRESPONSIVE_AFTER = 20
# A prefill shows no progress until it ends, so a long prompt earns time, at a rate far below
# what the hardware does.
GPU_PROMPT_BYTES_PER_TICK = 2000
CPU_PROMPT_BYTES_PER_TICK = 200
MAX_PROMPT_TICKS = 280


@dataclass
class Watchdog:
    health: EngineHealth
    gauges: GaugeReader
    traffic: Traffic
    # Starting and resizing have deadlines of their own.
    excused: Callable[[], bool]
    on_gpu: bool

    stalled_since: datetime | None = None
    recovered_at: datetime | None = None
    unresponsive: bool = False
    # Ticks rather than time, so that a starved sidecar does not blame the engine.
    _silence: int = 0
    _probe_error: str | None = None
    # An engine can be told to export none.
    _has_counters: bool = False

    @property
    def problem(self) -> str | None:
        if not self.unresponsive:
            return None
        return self._probe_error or "no token and no answer to a probe, though its port is open"

    async def run(self) -> None:
        async with in_background(self._probe_when_silent()):
            before = self._signs()
            while True:
                await asyncio.sleep(TICK_SECONDS)
                signs = self._signs()
                moved = any(
                    None not in pair and pair[0] != pair[1]
                    for pair in zip(before, signs, strict=True)
                )
                if moved or self.excused():
                    self._reset()
                else:
                    self._tick()
                before = signs

    def _signs(self) -> tuple[float | None, ...]:
        gauges = self.gauges.latest
        self._has_counters |= gauges.tokens is not None
        chunks = self.traffic.token_chunks if self._has_counters else self.traffic.chunks
        # The counters speak for requests that are not streamed, the cache for a chunked prefill.
        return chunks, gauges.tokens, gauges.kv_cache

    def _reset(self) -> None:
        if self.stalled_since:
            self.recovered_at = datetime.now(UTC)
        self._silence, self._probe_error = 0, None
        self.stalled_since, self.unresponsive = None, False

    def _tick(self) -> None:
        self._silence += 1
        if self._silence >= SUSPECT_AFTER and self.stalled_since is None:
            self.stalled_since = datetime.now(UTC) - timedelta(seconds=self._silence * TICK_SECONDS)
        # Without counters, a full batch of unstreamed requests looks just like a frozen engine.
        can_tell = self._has_counters or not self.traffic.in_flight or self._probe_error is not None
        self.unresponsive |= can_tell and self._silence >= self._patience()

    def _patience(self) -> float:
        rate = GPU_PROMPT_BYTES_PER_TICK if self.on_gpu else CPU_PROMPT_BYTES_PER_TICK
        largest = max((body.size for body in self.traffic.bodies), default=0)
        for_prompt = min(largest / rate, MAX_PROMPT_TICKS)
        for_slowness = PROBE_AFTER + 2 * self.health.first_probe_seconds / TICK_SECONDS
        return max(UNRESPONSIVE_AFTER, for_slowness) + for_prompt

    async def _probe_when_silent(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if self._silence < PROBE_AFTER:
                continue
            try:
                await self.health.check()
            except EngineError as error:
                self._probe_error = str(error)
                continue
            # A WebSocket, which has no body, may be silent for as long as it likes.
            has_work = any(b.size and not b.waits_for_its_client for b in self.traffic.bodies)
            counters_stand_still = has_work and self._has_counters
            # The health route runs no inference, so it cannot overrule the counters.
            if not (self.health.kind == "http" and counters_stand_still):
                self._reset()
