"""The clients: many streams that only read, and one that times first bytes among them."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from typing import cast

import httptools

from e2e.bench.sidecar.engine import EVENT, STREAM_PATH

OPEN_SECONDS = 60
OPENED_AT_ONCE = 256
PROBE_PAUSE_SECONDS = 0.005

_BODY = b'{"model": "bench", "prompt": "%b"}' % (b"x" * 200)
_MOVABLE = b'{"model": "bench", "stream": true, "messages": [{"content": "%b"}]}' % (b"x" * 200)


@dataclass
class Tally:
    body_bytes: int = 0
    # No stream ends by itself, so each that did was refused or broken.
    ended: int = 0
    transports: list[asyncio.Transport] = field(default_factory=list)

    @property
    def chunks(self) -> float:
        return self.body_bytes / len(EVENT)


class _Stream(asyncio.Protocol):
    def __init__(self, tally: Tally, body: bytes) -> None:
        self._body = body
        self.answered = asyncio.Event()
        self._tally = tally
        self._parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._tally.transports.append(self._transport)
        head = b"POST %b HTTP/1.1\r\nHost: bench\r\n" % STREAM_PATH.encode()
        self._transport.write(
            b"%bContent-Length: %d\r\n\r\n%b" % (head, len(self._body), self._body)
        )

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._tally.ended += 1
        self.answered.set()

    def on_headers_complete(self) -> None:
        self.answered.set()

    def on_body(self, piece: bytes) -> None:
        self._tally.body_bytes += len(piece)

    def on_message_complete(self) -> None:
        self._transport.abort()


@asynccontextmanager
async def streaming(
    port: int, streams: int, ip: str = "127.0.0.1", *, movable: bool = False
) -> AsyncIterator[Tally]:
    """Enters once every stream has its answer."""
    tally, loop = Tally(), asyncio.get_running_loop()
    turns, body = asyncio.Semaphore(OPENED_AT_ONCE), _MOVABLE if movable else _BODY

    async def open_one() -> None:
        async with turns:
            _, stream = await loop.create_connection(lambda: _Stream(tally, body), ip, port)
            await stream.answered.wait()

    try:
        async with asyncio.timeout(OPEN_SECONDS):
            await asyncio.gather(*(open_one() for _ in range(streams)))
        yield tally
    finally:
        for transport in tally.transports:
            transport.abort()


def first_byte_times(
    port: int, seconds: float, *, keep_alive: bool, ip: str = "127.0.0.1"
) -> list[float]:
    """Until the first byte of a body. Blocks: give it a process."""
    times: list[float] = []
    until = time.monotonic() + seconds
    with closing(HTTPConnection(ip, port, timeout=OPEN_SECONDS)) as connection:
        while len(times) < 2 or time.monotonic() < until:
            began = time.perf_counter()
            connection.request("POST", "/v1/completions", _BODY)
            reply = connection.getresponse()
            reply.read(1)
            times.append(time.perf_counter() - began)
            reply.read()
            if reply.status != 200:
                raise ConnectionError(f"a timed request was answered {reply.status}")
            if not keep_alive:
                connection.close()
            time.sleep(PROBE_PAUSE_SECONDS)
    return times
