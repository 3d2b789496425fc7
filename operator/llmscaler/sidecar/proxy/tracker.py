"""The exact count of requests. An engine's own gauges read 0 with a request in flight."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Protocol

from llmscaler.api.sidecar import Load
from llmscaler.sidecar.proxy.timing import Timing

OPENING_CHUNKS = 3
# Whoever has called the pod itself within this time may call it again.
DIRECT_CALLER_SECONDS = 600


class Forwarded(Protocol):
    @property
    def size(self) -> int:
        """Of the request's body, as far as that is known."""

    @property
    def waits_for_its_client(self) -> bool: ...


class Upload(Protocol):
    @property
    def is_uploading(self) -> bool: ...

    @property
    def is_stalled(self) -> bool: ...


class RequestTracker:
    def __init__(self, deployment: str = "") -> None:
        self.timing = Timing(deployment)
        # While set, each response tells its client to reconnect, which moves it to another pod.
        self.moving_clients = False
        # Everything that has arrived and is not yet answered.
        self.requests = 0
        # The part of that which no balancer has sent, and so none can move.
        self.direct = 0
        # The part that the engine has.
        self.bodies: set[Forwarded] = set()
        # The task of each, and the rank it was pinned to. None is wherever the engine put it.
        self.ranks_of: dict[asyncio.Task[object], int | None] = {}
        # The part that another engine has, and counts as its own load.
        self.failed_over = 0
        # What the engine works on with no request open, such as a background response.
        self.background = 0
        # When the engine last finished a request.
        self.last_forwarded = self._last_direct_call = -math.inf
        self.last_arrival = self.last_active = time.monotonic()
        self._last_active_date = datetime.now(UTC)
        # Signs of life: pieces of successful responses that have come back from the engine.
        self.chunks = 0
        # Those of them that only a running engine core can have made.
        self.token_chunks = 0
        self.responses_by_status: Counter[int] = Counter()
        # Requests whose body was still arriving at the last look.
        self._uploads: set[Upload] = set()
        self._connections: set[asyncio.Transport] = set()

    @property
    def in_flight(self) -> int:
        return len(self.bodies)

    @property
    def load(self) -> Load:
        """Without stalled uploads: more replicas would do nothing for them."""
        self._uploads = {each for each in self._uploads if each.is_uploading}
        stalled = {each for each in self._uploads if each.is_stalled}
        in_flight = self.in_flight - len(self.bodies.intersection(stalled))
        # A failed-over upload that stalls is left out twice.
        queued = max(self.requests - len(stalled) - in_flight - self.failed_over, 0)
        in_engine = in_flight or self.background
        arrivals = self.timing.meter.totals() if self.timing.target else None
        return Load(
            in_flight=in_engine,
            queued=queued,
            last_active=self._last_active_date,
            arrivals=arrivals,
        )

    @property
    def unfinished(self) -> int:
        """What would be cut if the engine stopped now."""
        return self.requests or self.background

    @property
    def has_clients(self) -> bool:
        return bool(self._connections)

    @property
    def called_directly(self) -> bool:
        return time.monotonic() - self._last_direct_call < DIRECT_CALLER_SECONDS

    def note_direct_call(self) -> None:
        """By anything but a balancer."""
        self._last_direct_call = time.monotonic()

    @contextmanager
    def connected(self, client: asyncio.Transport) -> Iterator[None]:
        self._connections.add(client)
        try:
            yield
        finally:
            self._connections.remove(client)

    @contextmanager
    def serving(self) -> Iterator[None]:
        self.requests += 1
        self.last_arrival = time.monotonic()
        try:
            yield
        finally:
            self.requests -= 1
            self._note_activity()

    @contextmanager
    def receiving(self, body: Upload) -> Iterator[None]:
        self._uploads.add(body)
        try:
            yield
        finally:
            self._uploads.discard(body)

    @contextmanager
    def serving_directly(self) -> Iterator[None]:
        self.direct += 1
        try:
            yield
        finally:
            self.direct -= 1

    @contextmanager
    def failing_over(self) -> Iterator[None]:
        self.failed_over += 1
        try:
            yield
        finally:
            self.failed_over -= 1

    @contextmanager
    def forwarding(self, body: Forwarded, rank: int | None) -> Iterator[None]:
        task = asyncio.current_task()
        assert task
        self.ranks_of[task] = rank
        self.bodies.add(body)
        try:
            yield
        finally:
            del self.ranks_of[task]
            self.bodies.remove(body)
            self.last_forwarded = time.monotonic()

    def note_background(self, count: int) -> None:
        self.background = count
        if count:
            self._note_activity()

    def _note_activity(self) -> None:
        self.last_active, self._last_active_date = time.monotonic(), datetime.now(UTC)

    def note_chunk(self, number: int, chunk: bytes) -> None:
        self.chunks += 1
        # The API process alone sends a stream's opening events and its keep-alive comments.
        self.token_chunks += number > OPENING_CHUNKS and not chunk.startswith(b":")

    def close_connections(self) -> None:
        """The last step of a drain, since it races with a client's next request.

        A request that is still open is cut, which tells its client more than the silence of an
        engine that freezes on SIGTERM.
        """
        for connection in self._connections:
            connection.abort()
