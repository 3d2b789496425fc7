"""`python -m e2e.bench.sidecar.engine STREAMS [IP...]`: once that many are open, pace them.

Given addresses, it stands in for a whole pod on each. It does nothing else, as the simulator
would be the bottleneck.
"""

import asyncio
import json
import math
import socket
import sys
import time
from collections import deque
from contextlib import AsyncExitStack
from itertools import product
from typing import cast

import httptools
import uvloop

from llmscaler.api.load import HEARTBEAT_SECONDS, LoadReport
from llmscaler.api.names import CONTROL_PORT, ENGINE_PORT, PROXY_PORT
from llmscaler.api.sidecar import LOAD_PATH
from llmscaler.sidecar.http.listener import accepting
from llmscaler.sidecar.http.messages import chunk

STREAM_PATH = "/v1/chat/completions"
CHUNKS_PER_SECOND = 50
EVENT = b"data: %b\n\n" % (b"x" * 192)
# An engine that cannot keep the pace slows down, and still answers new requests between turns.
MOST_CHUNKS_PER_TURN = 64

_CHUNK = b"%x\r\n%b\r\n" % (len(EVENT), EVENT)
_STREAM = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
# It passes for a list of models and for a completion.
_DOCUMENT = json.dumps({"data": [{"id": "bench"}], "choices": [{"text": "x"}]}).encode()
_REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(_DOCUMENT), _DOCUMENT)


class _Connection(asyncio.Protocol):
    def __init__(self, streams: deque[asyncio.Transport]) -> None:
        self._streams = streams
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_message_complete(self) -> None:
        path, self._url = self._url.decode(), b""
        if path == STREAM_PATH:
            self._transport.write(_STREAM + _CHUNK)
            self._streams.append(self._transport)
        elif path == LOAD_PATH:
            self._transport.write(_STREAM)
            self._report()
        else:
            self._transport.write(_REPLY)

    def _report(self) -> None:
        if not self._transport.is_closing():
            ip = self._transport.get_extra_info("sockname")[0]
            line = LoadReport(uid=ip, accepting=True).to_json().encode() + b"\n"
            self._transport.write(chunk(line))
            asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._report)


async def _main(count: int, pods: list[str]) -> None:
    streams: deque[asyncio.Transport] = deque()
    loop = asyncio.get_running_loop()

    async def serve(sock: socket.socket) -> None:
        await loop.connect_accepted_socket(lambda: _Connection(streams), sock)

    # uvloop's own server would be slow to accept among thousands of streams.
    async with AsyncExitStack() as stack:
        for address in list(product(pods, (PROXY_PORT, CONTROL_PORT))) or [
            ("127.0.0.1", ENGINE_PORT)
        ]:
            await stack.enter_async_context(accepting(*address, serve))
        while len(streams) < count:
            await asyncio.sleep(0.05)
        await _pace(streams)


async def _pace(streams: deque[asyncio.Transport]) -> None:
    owed, before = 0.0, time.monotonic()
    while True:
        await asyncio.sleep(0.001 if owed < 1 else 0)
        now = time.monotonic()
        owed = min(owed + (now - before) * len(streams) * CHUNKS_PER_SECOND, len(streams))
        before = now
        for _ in range(min(math.floor(owed), MOST_CHUNKS_PER_TURN)):
            owed -= 1
            if not (stream := streams.popleft()).is_closing():
                stream.write(_CHUNK)
                streams.append(stream)


if __name__ == "__main__":
    uvloop.run(_main(int(sys.argv[1]), sys.argv[2:]))
