"""The exact count of requests. An engine's own gauges read 0 with a request in flight."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from aiohttp import web

from llmscaler.api.sidecar import Load


class Traffic:
    def __init__(self) -> None:
        # While set, each reply tells its client to reconnect, which moves it to another pod.
        self.moving_clients = False
        self.in_flight = 0
        self.last_active = time.monotonic()
        self._open: set[web.RequestHandler] = set()
        self._idle: WeakSet[web.RequestHandler] = WeakSet()

    @property
    def requests(self) -> int:
        """Everything that has arrived and is not yet answered."""
        return len(self._open)

    @property
    def load(self) -> Load:
        return Load(in_flight=self.in_flight, queued=self.requests - self.in_flight)

    @contextmanager
    def serving(self, request: web.BaseRequest, *, counts: bool) -> Iterator[None]:
        connection = request.protocol
        self._idle.discard(connection)
        if counts:
            self._open.add(connection)
        try:
            yield
        finally:
            self._idle.add(connection)
            if counts:
                self._open.discard(connection)
                self.last_active = time.monotonic()

    @contextmanager
    def forwarding(self) -> Iterator[None]:
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    def close_idle_connections(self) -> None:
        """This races with a client's next request, so it comes last, after a quiet time."""
        for connection in list(self._idle):
            connection.force_close()
        self._idle.clear()

    def cut_open_requests(self) -> None:
        """A reset tells a client more than the silence of an engine that froze on SIGTERM."""
        for connection in list(self._open):
            if connection.transport:
                connection.transport.abort()
