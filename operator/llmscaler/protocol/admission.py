"""Whether an engine has room. It is told no capacity, and learns one from what the engine starts.

An engine may have a short queue of its own: as much as it starts in HORIZON_SECONDS. That keeps its
batches full, and leaves the rest of a backlog where any engine can take it.
"""

import math
from dataclasses import dataclass

from llmscaler.api.load import LoadReport
from llmscaler.protocol.latency import Pace

HORIZON_SECONDS = 0.25
# For each rank, the least that may be waiting to start. The bytes are one step of vLLM's prefill.
LEAST_PLACES, LEAST_BYTES = 4, 32 * 1024
# For so long after it has shown a queue, one waiting request is enough to keep a rank busy.
SATURATED_SECONDS = 2.0
MOST_BOOST = 64
# The gauges miss a request during its prefill, and for good if it never reaches the scheduler.
UNSEEN_SECONDS = 2.0
# A request has had time to show in the gauges; and nothing has changed for them to show.
READING_DUE_SECONDS, SETTLED_SECONDS = 0.05, 0.5


@dataclass(slots=True, eq=False)
class Ticket:
    size: int
    entered_at: float
    # Its first token will be seen. For any other, the gauges must tell when its prefill is over.
    is_streamed: bool = False
    in_prefill: bool = True
    # How long it is known to have been in the engine's queue.
    waited: float = 0.0


class Admission:
    def __init__(self, *, has_gauges: bool = True) -> None:
        self.ranks = 1
        # Without them, a request that waits looks like one that runs.
        self.has_gauges = has_gauges
        self.pace: Pace | None = None
        # Running totals: the requests that have had output, and their sizes.
        self.outputs = self.read_bytes = 0
        self._busy_seconds = self._request_seconds = self._timed_at = 0.0
        self.requests = self._context_bytes = self._prefill_bytes = self._unstarted_bytes = 0
        # Oldest first.
        self._unstarted: dict[Ticket, None] = {}
        # The most requests that have run at once since it last showed a queue.
        self._capacity = 0
        # What it started in about HORIZON_SECONDS, up to its last start.
        self._recent_requests = self._recent_bytes = 0.0
        # Rises while it has no room from us and yet no queue of its own, as in TCP's slow start.
        self._boost = 1
        self._started_at = self._queued_at = self._changed_at = self._boosted_at = -math.inf

    @property
    def unstarted(self) -> int:
        return len(self._unstarted)

    def times(self, now: float) -> tuple[float, float]:
        """Running totals: the seconds with any request in the engine, and those of all requests."""
        if self.requests:
            self._busy_seconds += now - self._timed_at
            self._request_seconds += (now - self._timed_at) * self.requests
        self._timed_at = now
        return self._busy_seconds, self._request_seconds

    def enter(self, size: int, now: float) -> Ticket:
        self.times(now)
        if self.pace:
            self.pace.spend(size / self.ranks, self._running_per_rank, now)
        ticket = Ticket(size, now)
        self._unstarted[ticket] = None
        self.requests += 1
        self._context_bytes += size
        self._prefill_bytes += size
        self._unstarted_bytes += size
        self._changed_at = now
        return ticket

    def note_output(self, ticket: Ticket, now: float) -> None:
        if ticket in self._unstarted:
            self._start(ticket, now)
        if ticket.in_prefill:
            ticket.in_prefill = False
            self._prefill_bytes -= ticket.size
            if self.pace:
                self.pace.refund(ticket.size / self.ranks, now - ticket.entered_at)
            self.outputs += 1
            self.read_bytes += ticket.size

    def leave(self, ticket: Ticket, now: float) -> None:
        self.note_output(ticket, now)
        self.times(now)
        self.requests -= 1
        self._context_bytes -= ticket.size
        self._changed_at = now

    def note_gauges(self, waiting: int, running: int | None, asked_at: float, now: float) -> None:
        """Engines start requests in their order, so those that still wait are the newest."""
        shown = [ticket for ticket in self._unstarted if ticket.entered_at <= asked_at]
        requests = self.requests - len(self._unstarted) + len(shown)
        unseen = 0 if running is None else requests - running
        recent = sum(now - ticket.entered_at < UNSEEN_SECONDS for ticket in shown)
        unstarted = max(waiting, min(unseen, recent))
        started = shown[: max(len(shown) - unstarted, 0)]
        for ticket in shown[-waiting:] if waiting else ():
            ticket.waited = asked_at - ticket.entered_at
        was_full = not self.has_room(now)
        for ticket in started:
            (self._start if ticket.is_streamed else self.note_output)(ticket, now)
        if waiting:
            self._capacity, self._queued_at = max(requests - unstarted, 0), now
        if waiting or not was_full:
            self._boost = max(self._boost // 2, 1)
        elif shown and self._started_at > self._boosted_at:
            self._boost, self._boosted_at = min(self._boost * 2, MOST_BOOST), now

    def has_room(self, now: float) -> bool:
        return not self.has_gauges or min(self._free_places(now), self._free_bytes()) > 0

    def needs_reading(self, now: float) -> bool:
        """Whether the gauges might show that it has room again."""
        oldest = next(iter(self._unstarted), None)
        is_due = oldest is not None and now - oldest.entered_at >= READING_DUE_SECONDS
        return is_due and now - self._changed_at < SETTLED_SECONDS and not self.has_room(now)

    def report(self, now: float) -> LoadReport:
        spare = self.pace.spare_bytes(self._running_per_rank, now) if self.pace else None
        return LoadReport(
            ranks=self.ranks,
            requests=self.requests,
            prefill_bytes=self._prefill_bytes,
            context_bytes=self._context_bytes,
            free_places=self._free_places(now) if self.has_gauges else None,
            free_bytes=self._free_bytes() if self.has_gauges else None,
            spare_bytes=None if spare is None else round(spare * self.ranks),
            queueing=self._is_saturated(now) and self.requests >= self._capacity,
        )

    @property
    def _running_per_rank(self) -> float:
        return (self.requests - len(self._unstarted)) / self.ranks

    def _is_saturated(self, now: float) -> bool:
        return now - self._queued_at < SATURATED_SECONDS

    def _free_places(self, now: float) -> int:
        least = 1 if self._is_saturated(now) else LEAST_PLACES
        queue = max(least * self.ranks, round(self._recent_requests))
        return self._capacity + self._boost * queue - self.requests

    def _free_bytes(self) -> int:
        queue = max(LEAST_BYTES * self.ranks, math.ceil(self._recent_bytes) + 1)
        return self._boost * queue - self._unstarted_bytes

    def _start(self, ticket: Ticket, now: float) -> None:
        del self._unstarted[ticket]
        self._unstarted_bytes -= ticket.size
        self._capacity = max(self._capacity, self.requests - len(self._unstarted))
        kept = math.exp((self._started_at - now) / HORIZON_SECONDS)
        self._recent_requests = self._recent_requests * kept + 1
        self._recent_bytes = self._recent_bytes * kept + ticket.size
        self._started_at = now
