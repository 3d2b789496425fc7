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
# As vLLM's, without and with the token's id.
EVENT = (
    b'data: {"id":"chatcmpl-989ed20b22d7a034","object":"chat.completion.chunk","created":1,'
    b'"model":"b","choices":[{"index":0,"delta":{"content":" word"},"logprobs":null,'
    b'"finish_reason":null,"token_ids":null}]}\n\n'
)
EVENT_WITH_ID = EVENT.replace(b'"token_ids":null', b'"token_ids":[12345]')
# They stand for the reply so far, which would take minutes to send.
PROMPT_TOKENS = 4000
# An engine that cannot keep the pace slows down, and still answers new requests between turns.
MOST_CHUNKS_PER_TURN = 64

_CHUNK, _CHUNK_WITH_ID = chunk(EVENT), chunk(EVENT_WITH_ID)
_PROMPT = b'}],"prompt_token_ids":[%b]}' % b",".join([b"12345"] * PROMPT_TOKENS)
_OPENING = chunk(EVENT_WITH_ID.replace(b"}]}", _PROMPT))
_STREAM = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
# It passes for a list of models and for a completion.
_DOCUMENT = json.dumps({"data": [{"id": "bench"}], "choices": [{"text": "x"}]}).encode()
_REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(_DOCUMENT), _DOCUMENT)

# Each with the chunk that it is sent.
Streams = deque[tuple[asyncio.Transport, bytes]]


class _Connection(asyncio.Protocol):
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._parser = httptools.HttpRequestParser(self)
        self._url = self._body = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_body(self, piece: bytes) -> None:
        self._body += piece

    def on_message_complete(self) -> None:
        path, self._url = self._url.decode(), b""
        has_ids, self._body = b"return_token_ids" in self._body, b""
        if path == STREAM_PATH:
            self._transport.write(_STREAM + (_OPENING if has_ids else _CHUNK))
            self._streams.append((self._transport, _CHUNK_WITH_ID if has_ids else _CHUNK))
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
    streams: Streams = deque()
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


async def _pace(streams: Streams) -> None:
    owed, before = 0.0, time.monotonic()
    while True:
        await asyncio.sleep(0.001 if owed < 1 else 0)
        now = time.monotonic()
        owed = min(owed + (now - before) * len(streams) * CHUNKS_PER_SECOND, len(streams))
        before = now
        for _ in range(min(math.floor(owed), MOST_CHUNKS_PER_TURN)):
            owed -= 1
            transport, data = stream = streams.popleft()
            if not transport.is_closing():
                transport.write(data)
                streams.append(stream)


if __name__ == "__main__":
    uvloop.run(_main(int(sys.argv[1]), sys.argv[2:]))
