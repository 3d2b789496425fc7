"""Notices an engine that makes no progress behind a live API: its /health stays 200."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from llmscaler.common.tasks import in_background
from llmscaler.engines.base import EngineError, ProbeRefusedError
from llmscaler.sidecar.health.probe import EngineHealth
from llmscaler.sidecar.health.scraper import Scraper
from llmscaler.sidecar.proxy.tracker import RequestTracker

TICK_SECONDS = 1.0
# In ticks with work to do and no progress. Engines that stop together are all suspects before the
# first of them is unresponsive.
PROBE_AFTER = 6
SUSPECT_AFTER = 12
UNRESPONSIVE_AFTER = 20
# Each probe is a request in the engine's own metrics. This is as rare as lets an idle engine's
# death be found within 30 s.
IDLE_PROBE_AFTER = 19
# A prefill shows no progress until it ends, so a long prompt earns time, at a rate far below
# what the hardware does.
GPU_PROMPT_BYTES_PER_TICK = 2000
CPU_PROMPT_BYTES_PER_TICK = 200
MAX_PROMPT_TICKS = 280
# A paused engine answers late or never. One that answers a probe this fast is not paused.
PROMPT_SECONDS = 2
DEAD_AFTER_ERRORS = 4


@dataclass
class Watchdog:
    health: EngineHealth
    scraper: Scraper
    tracker: RequestTracker
    # Starting and resizing have deadlines of their own.
    excused: Callable[[], bool]
    on_gpu: bool
    unresponsive_seconds: int
    # The ranks of a dense model step apart, so the others' progress can hide one that has none.
    watches_each_rank: bool = False
    # Is told what the engine said, which may be that a resize is committing.
    on_refused_probe: Callable[[str], None] = lambda _: None

    stalled_since: datetime | None = None
    recovered_at: datetime | None = None
    unresponsive: bool = False
    # Ticks rather than time, so that a starved sidecar does not blame the engine. Since the last
    # sign of life: all of them, those with work to do, and those with a probe unanswered.
    _silent: int = 0
    _waiting: int = 0
    _probing: int = 0
    _probe_error: str | None = None
    _prompt_errors: int = 0
    # An engine can be told to export none.
    _has_counters: bool = False
    _tokens_at_reset: Mapping[str, float] = field(default_factory=dict)

    @property
    def dead(self) -> bool:
        timed_out = self._waiting >= self.unresponsive_seconds
        return self.unresponsive and (timed_out or self._prompt_errors >= DEAD_AFTER_ERRORS)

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
                if (moved and not self._silent_ranks()) or self.excused():
                    self._reset()
                else:
                    self._tick()
                before = signs

    def _signs(self) -> tuple[float | None, ...]:
        gauges = self.scraper.latest
        self._has_counters |= gauges.tokens is not None
        chunks = self.tracker.token_chunks if self._has_counters else self.tracker.chunks
        # The counters speak for requests that are not streamed, the cache for a chunked prefill.
        return chunks, gauges.tokens, gauges.kv_cache

    def _silent_ranks(self) -> list[str]:
        # No other request can be sent to a rank of our choice.
        if not self.watches_each_rank or self.health.kind != "generate":
            return []
        counters = self.scraper.latest.tokens_by_rank.items()
        return [rank for rank, tokens in counters if self._tokens_at_reset.get(rank) == tokens]

    def _reset(self) -> None:
        self._tokens_at_reset = self.scraper.latest.tokens_by_rank
        if self.stalled_since:
            self.recovered_at = datetime.now(UTC)
        self._silent = self._waiting = self._probing = self._prompt_errors = 0
        self.stalled_since, self.unresponsive, self._probe_error = None, False, None

    @property
    def _probe_is_due(self) -> bool:
        return self._waiting >= PROBE_AFTER or self._silent >= IDLE_PROBE_AFTER

    def _tick(self) -> None:
        self._probing += self._probe_is_due
        self._waiting += self._probe_is_due or self._has_work
        self._silent += 1
        self.unresponsive |= self._is_overdue()
        if self.stalled_since is None and (self.unresponsive or self._waiting >= SUSPECT_AFTER):
            self.stalled_since = datetime.now(UTC) - timedelta(seconds=self._waiting * TICK_SECONDS)

    @property
    def _has_work(self) -> bool:
        return bool(self.tracker.in_flight or self.tracker.background)

    def _is_overdue(self) -> bool:
        for_probe = PROBE_AFTER + 2 * self.health.first_probe_seconds / TICK_SECONDS
        if self._probing < for_probe:
            return False
        if self._prompt_errors >= DEAD_AFTER_ERRORS or not self._has_work:
            # No other request explains it.
            return self._silent >= UNRESPONSIVE_AFTER
        # Without counters, a full batch of unstreamed requests looks just like a frozen engine.
        can_tell = self._has_counters or self._probe_error is not None
        rate = GPU_PROMPT_BYTES_PER_TICK if self.on_gpu else CPU_PROMPT_BYTES_PER_TICK
        largest = max((body.size for body in self.tracker.bodies), default=0)
        for_prompt = min(largest / rate, MAX_PROMPT_TICKS)
        return can_tell and self._waiting >= UNRESPONSIVE_AFTER + for_prompt

    async def _probe_when_silent(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if self._probe_is_due:
                await self._probe()

    async def _probe(self) -> None:
        began, error = time.monotonic(), None
        try:
            # Not the others: a probe could wait for long behind their queues.
            checks = [self.health.check(rank=rank) for rank in self._silent_ranks()]
            await asyncio.gather(*checks or [self.health.check()])
        except EngineError as failure:
            error = failure
        if isinstance(error, ProbeRefusedError):
            self.on_refused_probe(str(error))
        is_prompt = time.monotonic() - began < PROMPT_SECONDS
        status = error.status if is_prompt and isinstance(error, ProbeRefusedError) else None
        is_broken = status == HTTPStatus.INTERNAL_SERVER_ERROR
        self._prompt_errors = self._prompt_errors + 1 if is_broken else 0
        if error and status != HTTPStatus.TOO_MANY_REQUESTS:
            self._probe_error = str(error)
        elif not error and self.health.kind != "http":
            self.scraper.note_probe(is_prompt=is_prompt)
            self._reset()
        # The health route and a 429 come from the API process, and cannot overrule the counters.
        elif not self._counters_should_move():
            self._reset()

    def _counters_should_move(self) -> bool:
        # A WebSocket, which has no body, may be silent for as long as it likes.
        bodies = self.tracker.bodies
        return self._has_counters and any(b.size and not b.waits_for_its_client for b in bodies)
