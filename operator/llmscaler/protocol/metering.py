"""Counts what arrives and how it fares, and what an engine spends its time on."""

import bisect

from llmscaler.api.traffic import WAIT_BOUNDS, Arrivals, Effort
from llmscaler.protocol.admission import Admission

# A prefill is booked when it ends, so a sample must hold several.
LEAST_SECONDS, LEAST_REQUESTS, MOST_SECONDS = 1.5, 6, 20
# For one request.
MOST_TOKENS_PER_SECOND = 2000
# Below this share, the KV cache says little of how many requests would fill it.
TELLING_KV_CACHE = 0.1


class ArrivalMeter:
    def __init__(self) -> None:
        self._requests = self._size = self._late = 0
        self._waits = [0.0] * (len(WAIT_BOUNDS) + 1)

    def note_arrival(self, size: int) -> None:
        self._requests += 1
        self._size += size

    def note_end(self, wait: float, *, is_on_time: bool) -> None:
        self._waits[bisect.bisect_left(WAIT_BOUNDS, wait)] += 1
        self._late += not is_on_time

    def totals(self) -> Arrivals:
        return Arrivals(
            requests=self._requests, size=self._size, late=self._late, waits=self._waits
        )


class EffortMeter:
    def __init__(self, admission: Admission) -> None:
        self.totals = Effort()
        self._admission = admission
        # Each total as it stood when this sample began.
        self._began: tuple[float, ...] | None = None
        self._read_at = self._waiting_seconds = self._kv_cache = self._kv_requests = 0.0
        self._most_running = self._full_at = 0.0
        self._waiting = 0

    def note_reading(
        self, tokens: float, waiting: int, running: float | None, kv_cache: float | None, now: float
    ) -> None:
        """`tokens` counts all that the engine has generated."""
        admission = self._admission
        waiting = min(waiting, admission.requests)
        running = (admission.requests - waiting if running is None else running) / admission.ranks
        self._waiting_seconds += (now - self._read_at) * (waiting + self._waiting) / 2
        self._most_running = max(self._most_running, running)
        if waiting and self._waiting:
            self._full_at = max(self._full_at, running)
        if kv_cache and kv_cache >= TELLING_KV_CACHE and running:
            self._kv_cache += kv_cache
            self._kv_requests += running
        self._read_at, self._waiting = now, waiting
        busy_seconds, request_seconds = admission.times(now)
        running_seconds = request_seconds - self._waiting_seconds
        marks = (
            now,
            busy_seconds,
            running_seconds,
            admission.outputs,
            admission.read_bytes,
            tokens,
        )
        # A counter that falls or leaps has been reset, or was unknown for a while.
        if self._began is None or not 0 <= tokens - self._began[-1] <= MOST_TOKENS_PER_SECOND * (
            marks[2] - self._began[2] + 1
        ):
            self._began = marks
            return
        seconds, *sample = (new - old for new, old in zip(marks, self._began, strict=True))
        is_enough = sample[2] >= LEAST_REQUESTS or not admission.requests
        if seconds >= (LEAST_SECONDS if is_enough else MOST_SECONDS):
            self._began = marks
            self._add(*sample)

    def _add(
        self, busy: float, running: float, requests: float, size: float, tokens: float
    ) -> None:
        # An embedding has no tokens, but takes a step too.
        if not (tokens := max(tokens, requests)) or running <= 0:
            return
        ranks, totals = self._admission.ranks, self.totals
        # Each step gives one token to every request that runs.
        parts = (tokens * min(busy / running, 1), size / ranks, tokens / ranks)
        products = [one * other for one in parts for other in (*parts, busy)]
        before = totals.products or [0] * len(products)
        self.totals = Effort(
            samples=totals.samples + 1,
            requests=totals.requests + requests,
            tokens=totals.tokens + tokens,
            products=[old + new for old, new in zip(before, products, strict=True)],
            kv_cache=self._kv_cache,
            kv_requests=self._kv_requests,
            most_running=self._most_running,
            full_at=self._full_at,
        )
