"""Notices a dead engine behind a live API: /health stays 200 with the engine's core frozen."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from llmscaler.engines.base import EngineError
from llmscaler.sidecar.gauges import GaugeReader
from llmscaler.sidecar.health import EngineHealth
from llmscaler.sidecar.traffic import Traffic
from llmscaler.sidecar.valve import Valve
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
    valve: Valve
    on_gpu: bool

    stalled_since: datetime | None = None
    unresponsive: bool = False
    # Ticks rather than time, so that a starved sidecar does not blame the engine.
    _silence: int = 0
    _probe_error: str | None = None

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
                # Starting and resizing have deadlines of their own.
                if moved or not self.health.serving or self.valve.unsteady:
                    self._reset()
                else:
                    self._tick()
                before = signs

    def _signs(self) -> tuple[float | None, ...]:
        # The counters speak for requests that are not streamed, the cache for a chunked prefill.
        return self.traffic.chunks, self.gauges.latest.tokens, self.gauges.latest.kv_cache

    def _reset(self) -> None:
        self._silence, self._probe_error = 0, None
        self.stalled_since, self.unresponsive = None, False

    def _tick(self) -> None:
        self._silence += 1
        if self._silence >= SUSPECT_AFTER and self.stalled_since is None:
            self.stalled_since = datetime.now(UTC) - timedelta(seconds=self._silence * TICK_SECONDS)
        self.unresponsive |= self._silence >= self._patience()

    def _patience(self) -> float:
        rate = GPU_PROMPT_BYTES_PER_TICK if self.on_gpu else CPU_PROMPT_BYTES_PER_TICK
        for_prompt = min(max(self.traffic.body_sizes, default=0) / rate, MAX_PROMPT_TICKS)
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
            counters_stand_still = self.traffic.in_flight and self.gauges.latest.tokens is not None
            # The health route runs no inference, so it cannot overrule the counters.
            if not (self.health.kind == "http" and counters_stand_still):
                self._reset()
