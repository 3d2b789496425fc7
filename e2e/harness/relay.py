"""A TCP relay on loopback, which can fail as a network does."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

LOOPBACK = "127.0.0.1"


class Relay:
    def __init__(self, upstream_port: int) -> None:
        self.port = 0
        self._upstream_port = upstream_port
        self._passing = asyncio.Event()
        self._passing.set()
        self._connections: set[asyncio.Task[None]] = set()

    @classmethod
    @asynccontextmanager
    async def to(cls, upstream_port: int) -> AsyncIterator["Relay"]:
        relay = cls(upstream_port)
        async with await asyncio.start_server(relay._accept, LOOPBACK) as server:
            relay.port = server.sockets[0].getsockname()[1]
            try:
                yield relay
            finally:
                relay.cut()

    def hold(self) -> None:
        """Requests stay on the wire. Answers and watch events still pass."""
        self._passing.clear()

    def deliver(self) -> None:
        """What was held arrives, with no word that its sender has since hung up."""
        self._passing.set()

    def cut(self) -> None:
        for connection in self._connections:
            connection.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.create_task(self._relay(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.close())

    async def _relay(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        try:
            answers, server = await asyncio.open_connection(LOOPBACK, self._upstream_port)
        except OSError:
            return
        sending = asyncio.create_task(self._send(requests, server))
        try:
            with suppress(OSError):
                while data := await answers.read(2**16):
                    if not client.is_closing():
                        client.write(data)
        finally:
            sending.cancel()
            server.close()

    async def _send(self, requests: asyncio.StreamReader, server: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await requests.read(2**16):
                held = not self._passing.is_set()
                await self._passing.wait()
                server.write(data)
                if held:
                    return
        server.close()
