"""One TCP connection, to a client or to an engine, with back-pressure in both directions."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Generic, cast

from llmscaler.sidecar.http.messages import HttpError
from llmscaler.sidecar.http.parsing import END, H, Parser

# Reading goes on up to here with nobody waiting, as that is how a peer is seen to leave.
READ_AHEAD_BYTES = 64 * 1024

Deliver = Callable[[bytes], None]


@dataclass(frozen=True, slots=True)
class _Pipe:
    sink: "Connection[Any]"
    deliver: Deliver


class ClosedError(HttpError):
    """Only an engine's closing is ever reported: a client that has left hears nothing."""

    def __init__(self, *, mid_message: bool) -> None:
        ending = " in full" if mid_message else ""
        super().__init__(HTTPStatus.BAD_GATEWAY, f"the engine did not answer{ending}")
        self.mid_message = mid_message


class Connection(asyncio.Protocol, ABC, Generic[H]):
    transport: asyncio.Transport

    def __init__(self, parser: Parser[H]) -> None:
        self._parser = parser
        self._news = asyncio.Event()
        self._flushed = asyncio.Event()
        self._flushed.set()
        self._pipe: _Pipe | None = None
        self.is_behind = self._closed = self._closed_cleanly = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # The kernel's buffer is enough, and what is in it outlives this process.
        self.transport.set_write_buffer_limits(0)

    def data_received(self, data: bytes) -> None:
        # A token's whole way through the proxy. Waking `pipe` would do the same, at a price.
        if self._pipe is None or self._pipe.sink.is_behind:
            self._parser.feed(data)
        elif piece := self._parser.feed_for_lone_piece(data):
            self._pipe.deliver(piece)
            return
        if len(self._parser.unparsed) > READ_AHEAD_BYTES:
            self.transport.pause_reading()
        self._news.set()
        self._note_memory(has_grown=True)

    def eof_received(self) -> None:
        self._closed_cleanly = True
        self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = True
        self._news.set()
        self._flushed.set()

    def pause_writing(self) -> None:
        self.is_behind = True
        self._flushed.clear()
        self._note_memory()

    def resume_writing(self) -> None:
        self.is_behind = False
        self._flushed.set()
        self._note_memory()

    def write(self, data: bytes) -> None:
        # The loss of a connection is for its reader to report.
        if not self.transport.is_closing():
            self.transport.write(data)

    async def flush(self) -> None:
        await self._flushed.wait()

    async def read_head(self) -> H:
        head = await self._next()
        assert not isinstance(head, bytes)
        return head

    async def read(self) -> bytes:
        """The next piece of the body, which is empty at its end."""
        piece = await self._next()
        assert isinstance(piece, bytes)
        return piece

    async def pipe(self, sink: "Connection[Any]", deliver: Deliver) -> None:
        """Deliver the rest of the body, no faster than `sink` takes it."""
        self._pipe = _Pipe(sink, deliver)
        try:
            while piece := await self.read():
                deliver(piece)
                # Or it would stay in memory, uncounted, for as long as the next one takes.
                del piece
                await sink.flush()
        finally:
            self._pipe = None

    def close(self) -> None:
        self._parser.discard()
        self.transport.abort()

    @property
    def _buffered_bytes(self) -> int:
        return self._parser.memory_bytes + self.transport.get_write_buffer_size()

    @abstractmethod
    def _note_memory(self, *, has_grown: bool = False) -> None:
        """Only a read says `has_grown`, so that no task is refused in the middle of a step."""

    async def _wait_for_data(self) -> None:
        await self._news.wait()

    async def _next(self) -> H | bytes:
        while (event := self._parser.next()) is None:
            if self._closed_cleanly and self._parser.ends_at_close():
                return END
            if self._closed:
                raise ClosedError(mid_message=not self._parser.is_between_messages)
            self._resume_reading()
            self._news.clear()
            self._note_memory()
            await self._wait_for_data()
        self._note_memory()
        # This may have been the end of a request, with nothing more to be read for a long time.
        if not self._parser.unparsed:
            self._resume_reading()
        return event

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()
