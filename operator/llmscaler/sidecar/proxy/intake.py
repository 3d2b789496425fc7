"""An engine's admission, on the clock: which requests of balancers it takes, and what they hear."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llmscaler.api.load import Departure, LoadReport
from llmscaler.api.traffic import Target
from llmscaler.common.models import merged
from llmscaler.engines.base import Gauges
from llmscaler.protocol.admission import Admission, Ticket
from llmscaler.protocol.latency import Pace
from llmscaler.protocol.metering import EffortMeter
from llmscaler.sidecar.load_feed import LoadFeed
from llmscaler.sidecar.proxy.queue import RequestQueue


class Intake:
    def __init__(self, uid: str, queue: RequestQueue, *, has_gauges: bool = True) -> None:
        self.uid = uid
        self.feed = LoadFeed(self._report)
        self.is_accepting: Callable[[], bool] = lambda: True
        self.departure: Callable[[], Departure | None] = lambda: None
        self.ranks: Callable[[], int | None] = lambda: 1
        self.ask_for_reading: Callable[[], None] = lambda: None
        self._queue = queue
        self._admission = Admission(has_gauges=has_gauges)
        self.effort = EffortMeter(self._admission)
        self._refusals = 0

    def aim_at(self, target: Target | None) -> None:
        self._admission.pace = Pace.of(target)

    def note_effort(self, gauges: Gauges, chunks: int) -> None:
        """Where the engine counts no tokens, the pieces of its responses stand for them."""
        self._admission.ranks = self.ranks() or self._admission.ranks
        tokens = chunks if gauges.generated is None else gauges.generated
        self.effort.note_reading(
            tokens, gauges.waiting or 0, gauges.running, gauges.kv_cache, time.monotonic()
        )

    def has_room(self) -> bool:
        is_open = self._queue.takes_all and self.is_accepting()
        return is_open and self._admission.has_room(time.monotonic())

    @contextmanager
    def admitted(self, size: int) -> Iterator[Ticket]:
        ticket = self._admission.enter(size, time.monotonic())
        self.feed.note_change()
        try:
            yield ticket
        finally:
            self._admission.leave(ticket, time.monotonic())
            self.feed.note_change()

    def note_output(self, ticket: Ticket) -> None:
        self._admission.note_output(ticket, time.monotonic())
        self.feed.note_change()

    def note_refusal(self) -> None:
        self._refusals += 1
        self.feed.note_change()

    def note_gauges(self, gauges: Gauges | None, asked_at: float) -> None:
        """None if the engine did not answer, which says nothing of whether it has any."""
        if gauges:
            self._admission.has_gauges = gauges.waiting is not None
        waiting, running = (gauges.waiting or 0, gauges.running) if gauges else (0, 0)
        self._admission.note_gauges(waiting, running, asked_at, time.monotonic())
        self.feed.note_change()

    def _report(self) -> LoadReport:
        admission, now = self._admission, time.monotonic()
        admission.ranks = self.ranks() or admission.ranks
        # Here, so that an engine that no balancer follows is scraped no more often.
        if admission.needs_reading(now):
            self.ask_for_reading()
        report = admission.report(now)
        ours = LoadReport(
            uid=self.uid,
            accepting=self.is_accepting(),
            free_places=report.free_places if self._queue.takes_all else 0,
            refusals=self._refusals,
            departure=self.departure(),
        )
        return merged(report, ours)
