"""Queues requests while there is nowhere to send them, bounded in count, bytes and time."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class OverflowedError(Exception):
    """A request cannot be held any longer, or at all."""


class Valve:
    def __init__(
        self,
        origins: Sequence[str],
        max_seconds: float,
        max_requests: int = 2048,
        max_bytes: int = 64 * 2**20,
    ) -> None:
        self.max_seconds = max_seconds
        # Set while the upstream is likely to turn requests away, so that bodies must be kept.
        self.unsteady = False
        self._max_requests = max_requests
        self._free_bytes = max_bytes
        self._waiting = 0
        self._turn = 0
        self._open = asyncio.Event()
        self.route_to(origins)

    @property
    def is_open(self) -> bool:
        return self._open.is_set()

    def route_to(self, origins: Sequence[str]) -> None:
        self._origins = origins
        if origins:
            self.open()
        else:
            self.shut()

    def open(self) -> None:
        self._open.set()

    def shut(self) -> None:
        self._open.clear()

    async def next_origin(self, deadline: float) -> str:
        """Where to send a request. `deadline` is on the event loop's clock."""
        if not self._open.is_set():
            await self._wait(deadline)
        origin = self.any_origin()
        assert origin
        return origin

    def any_origin(self) -> str | None:
        self._turn += 1
        return self._origins[self._turn % len(self._origins)] if self._origins else None

    @contextmanager
    def keeping(self, size: int) -> Iterator[None]:
        """Count bytes of a request's body that stay in memory."""
        if size > self._free_bytes:
            raise OverflowedError("too many bytes are waiting")
        self._free_bytes -= size
        try:
            yield
        finally:
            self._free_bytes += size

    async def _wait(self, deadline: float) -> None:
        if self._waiting >= self._max_requests:
            raise OverflowedError("too many requests are waiting")
        self._waiting += 1
        try:
            async with asyncio.timeout_at(deadline):
                # It may have shut again between the wake-up call and our turn to run.
                while not self._open.is_set():
                    await self._open.wait()
        except TimeoutError:
            raise OverflowedError(f"waited {self.max_seconds:g} s") from None
        finally:
            self._waiting -= 1
