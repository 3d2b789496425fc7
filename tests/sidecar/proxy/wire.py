"""The proxy alone, between a client and an engine that both deal in raw bytes.

What comes out of it is read with h11, a parser that shares nothing with its own.
"""

import asyncio
import random
import socket
import struct
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import h11
from aiohttp import web

from llmscaler.engines import ENGINES
from llmscaler.sidecar.api_keys import ApiKeys
from llmscaler.sidecar.proxy.intake import Intake
from llmscaler.sidecar.proxy.proxy import Proxy, ProxyOptions
from llmscaler.sidecar.proxy.queue import RequestQueue
from llmscaler.sidecar.proxy.tracker import RequestTracker

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
STREAM = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n"
# What an engine may do in the course of a reply, besides write bytes and wait for events.
CLOSE, RESET = "close", "reset"


def request(target="/v1/completions", *headers, method="POST", body=b"", version="1.1"):
    lines = [f"{method} {target} HTTP/{version}", "Host: qwen:8000", *headers]
    if body:
        lines.append(f"Content-Length: {len(body)}")
    return "\r\n".join([*lines, "\r\n"]).encode("latin-1") + body


@dataclass
class Message:
    head: h11.Request | h11.Response
    body: bytes = b""

    @property
    def headers(self):
        return {name.decode(): value.decode("latin-1") for name, value in self.head.headers}


class End:
    def __init__(self, options, reader, writer):
        self.options, self.reader, self.writer, self.unread = options, reader, writer, b""

    async def receive(self, method="POST"):
        """The next whole message, or None if the connection ends before one begins."""
        parser, message = h11.Connection(self.options, max_incomplete_event_size=2**20), None
        if self.options is h11.CLIENT:
            parser.send(h11.Request(method=method, target="/", headers=[("Host", "x")]))
        data = self.unread or await self.reader.read(2**16)
        if not data:
            return None
        parser.receive_data(data)
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(await self.reader.read(2**16))
            elif isinstance(event, h11.Data):
                message.body += event.data
            else:
                message = Message(event)
        self.unread = parser.trailing_data[0]
        return message

    async def ask(self, data, method="POST"):
        self.writer.write(data)
        return await self.receive(method)

    def reset(self):
        sock = self.writer.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.writer.transport.abort()


class Wire(AsyncExitStack):
    """The engine plays `scripts`, one for each request, and answers OK when they have run out."""

    def __init__(self):
        super().__init__()
        self.ip = "127." + ".".join(str(random.SystemRandom().randint(1, 254)) for _ in range(3))
        self.url = f"http://{self.ip}:8000"
        self.tracker, self.queue = (
            RequestTracker(),
            RequestQueue(f"http://{self.ip}:8200", max_seconds=20),
        )
        self.scripts, self.seen, self.connections, self.open = [], [], 0, 0

    async def start(self, handler=None, engine=ENGINES["vllm"], **options):
        """With a handler, the engine is an aiohttp server instead."""
        if handler:
            server = web.Server(
                handler, handler_cancellation=True, auto_decompress=False, access_log=None
            )
            runner = web.ServerRunner(server, shutdown_timeout=0.01)
            await runner.setup()
            self.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, self.ip, 8200).start()
        else:
            self.callback((await asyncio.start_server(self._serve, self.ip, 8200)).close)
        options["keys"] = ApiKeys("llm", None, options.pop("api_key", None))
        proxy = Proxy(
            engine, self.tracker, self.queue, Intake("uid", self.queue), ProxyOptions(**options)
        )
        await self.enter_async_context(proxy.listening(self.ip, 8000))
        return self

    async def connect(self):
        client = End(h11.CLIENT, *await asyncio.open_connection(self.ip, 8000))
        self.callback(lambda: client.writer.transport.abort())
        return client

    async def ask(self, data, method="POST"):
        return await (await self.connect()).ask(data, method)

    async def _serve(self, reader, writer):
        self.connections += 1
        self.open += 1
        end = End(h11.SERVER, reader, writer)
        with suppress(ConnectionError, h11.RemoteProtocolError):
            while not writer.is_closing() and (message := await end.receive()):
                self.seen.append(message)
                for step in self.scripts.pop(0) if self.scripts else [OK]:
                    await _play(step, end)
        writer.close()
        self.open -= 1


async def _play(step, end):
    if step == CLOSE:
        end.writer.close()
    elif step == RESET:
        end.reset()
    elif isinstance(step, bytes):
        end.writer.write(step)
    else:
        await step.wait()
