"""A client's connection: its requests one at a time, and the writing of their replies."""

import asyncio
import json
import logging
import random
import socket
import struct
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from http import HTTPStatus

from llmscaler.sidecar.proxy.connection import Connection
from llmscaler.sidecar.proxy.messages import (
    CHUNKED,
    LAST_CHUNK,
    WEBSOCKET,
    Header,
    HttpError,
    Request,
    chunk,
    content_length,
    head_bytes,
)
from llmscaler.sidecar.proxy.parsing import RequestParser

log = logging.getLogger(__name__)

# A Service balances connections, not requests, so new pods get work only as clients reconnect.
# Spread out, so that clients which connected together do not all move together.
MAX_AGE_SECONDS = (5.0, 10.0)
# Closing races with the next request, so this outlasts the idle time of any pool or balancer.
IDLE_SECONDS = 3630
LINGER_SECONDS = 10
RETRY_AFTER_SECONDS = 5

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


class Client(Connection[Request]):
    def __init__(self) -> None:
        super().__init__(RequestParser())
        self.has_sent_all = False
        self.status: int | None = None
        self._old_at = time.monotonic() + random.uniform(*MAX_AGE_SECONDS)
        self._request: Request | None = None
        self._task: asyncio.Task[None] | None = None
        self._stays = self._is_chunked = self._resets = False

    @staticmethod
    async def over(sock: socket.socket) -> "Client":
        _, client = await asyncio.get_running_loop().connect_accepted_socket(Client, sock)
        return client

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        # A client that leaves must free its slot in the engine.
        if self._task:
            self._task.cancel()

    async def serve(self, handle: Callable[["Client", Request], Awaitable[None]]) -> None:
        if self._closed:
            return
        self._task = asyncio.current_task()
        try:
            while await self._exchange(handle):
                pass
            await self._linger()
        finally:
            self.close()

    async def read(self) -> bytes:
        piece = await super().read()
        self.has_sent_all = not piece
        return piece

    def invite_body(self, request: Request) -> None:
        expects = request.values.get(b"expect", b"").lower() == b"100-continue"
        if expects and not request.is_http_1_0:
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def takes_body(self, status: int) -> bool:
        is_head = self._request is not None and self._request.method == b"HEAD"
        return not is_head and status not in (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)

    def begin(
        self, status: int, headers: Iterable[Header], length: int | None, *, last: bool
    ) -> None:
        """Write the head of a reply. After the `last` one, the client has to reconnect."""
        request, ours = self._request, list[Header]()
        is_http_1_0 = request is not None and request.is_http_1_0
        self.status, self._is_chunked = status, False
        self._stays = (
            request is not None
            and request.keep_alive
            and self.has_sent_all
            and not (last or request.is_socket or time.monotonic() >= self._old_at)
        )
        if status == HTTPStatus.SWITCHING_PROTOCOLS:
            ours += WEBSOCKET
        else:
            if length is not None:
                ours.append(content_length(length))
            elif self.takes_body(status) and is_http_1_0:
                # Only the closing can end this body, so any other closing has to be a reset.
                self._stays = False
                self._reset_on_close(True)
            elif self.takes_body(status):
                self._is_chunked = True
                ours.append(CHUNKED)
            if is_http_1_0 or not self._stays:
                ours.append((b"Connection", b"keep-alive" if self._stays else b"close"))
        line = b"HTTP/1.1 %d %b" % (status, _PHRASES.get(status, b""))
        self.write(head_bytes(line, [*headers, *ours]))

    def send(self, piece: bytes) -> None:
        self.write(chunk(piece) if self._is_chunked else piece)

    async def finish(self) -> None:
        if self._is_chunked:
            self.write(LAST_CHUNK)
        await self.flush()
        if self._resets:
            self._reset_on_close(False)

    def answer(self, status: int, body: bytes = b"", kind: str = "application/json") -> None:
        """A reply of our own. The client's next attempt should be balanced anew."""
        headers = [(b"Content-Type", kind.encode())] if body else []
        if status == HTTPStatus.SERVICE_UNAVAILABLE:
            headers.append((b"Retry-After", b"%d" % RETRY_AFTER_SECONDS))
        self.begin(
            status, headers, None if status == HTTPStatus.NO_CONTENT else len(body), last=True
        )
        if self.takes_body(status):
            self.send(body)

    def report(self, error: HttpError) -> None:
        if self.status is None:
            status = int(error.status)
            details = {"message": str(error), "type": "llmscaler", "param": None, "code": status}
            self.answer(status, json.dumps({"error": details}).encode())
        else:
            # Ending the reply normally would make a broken stream look whole.
            log.info("a reply broke off: %s", error)
            self._stays = False

    async def _exchange(self, handle: Callable[["Client", Request], Awaitable[None]]) -> bool:
        """Whether another may follow."""
        self._request = self.status = None
        self.has_sent_all = self._stays = False
        idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.close)
        try:
            self._request = await self.read_head()
            idle.cancel()
            await handle(self, self._request)
        except HttpError as error:
            self.report(error)
        finally:
            idle.cancel()
        return self._stays

    async def _linger(self) -> None:
        """Closing with bytes unread sends a reset, which can overtake the reply."""
        if self._resets or self.transport.is_closing():
            return
        self._parser.discard()
        self._resume_reading()
        with suppress(OSError):
            self.transport.write_eof()
            # Cut short when the client closes its side.
            await asyncio.sleep(LINGER_SECONDS)

    def _reset_on_close(self, resets: bool) -> None:
        self._resets = resets
        if not self.transport.is_closing():
            linger = struct.pack("ii", resets, 0)
            sock = self.transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
