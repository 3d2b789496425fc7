"""A client's connection: its requests one at a time, and the writing of their responses."""

import asyncio
import logging
import random
import socket
import struct
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from enum import Enum, auto
from http import HTTPStatus

from llmscaler.sidecar.http.connection import Connection
from llmscaler.sidecar.http.limits import Budget
from llmscaler.sidecar.http.messages import (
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
from llmscaler.sidecar.http.parsing import RequestParser

log = logging.getLogger(__name__)

# A Service balances connections, not requests, so new pods get work only as clients reconnect.
# Spread out, so that clients which connected together do not all move together.
MAX_AGE_SECONDS = (5.0, 10.0)
# Closing races with the next request, so this outlasts the idle time of any pool or balancer.
IDLE_SECONDS = 3630
LINGER_SECONDS = 10
RETRY_AFTER_SECONDS = 5
# From a head's first byte to its last.
HEAD_SECONDS = 10
# How far a body may fall behind the least rate. Being ahead of it earns nothing for later.
BODY_SECONDS = 20
MIN_BODY_BYTES_PER_SECOND = 1024
# An upload that is this far behind is not counted as load.
STALLED_SECONDS = 2

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


class _Awaiting(Enum):
    """What the client owes us."""

    REQUEST = auto()
    HEAD = auto()
    BODY = auto()
    NOTHING = auto()


class Downstream(Connection[Request]):
    def __init__(self, budget: Budget) -> None:
        super().__init__(RequestParser())
        self._budget = budget
        self._request_bytes = self._kept_bytes = self._upstream_bytes = self._progress_bytes = 0
        self._awaiting = _Awaiting.REQUEST
        self._deadline = 0.0
        # The deadline runs only while we wait for the client, not while the engine holds it back.
        self._clock_stopped_at: float | None = None
        self._is_refused = self._is_reused = False
        self.has_sent_all = False
        self.status: int | None = None
        # Of this response: when its body began, and its events if it is a stream of them.
        self.first_sent_at: float | None = None
        self.events: int | None = None
        self._old_at = time.monotonic() + random.uniform(*MAX_AGE_SECONDS)
        self._request: Request | None = None
        self._task: asyncio.Task[None] | None = None
        self._stays = self._is_chunked = self._resets = False

    @staticmethod
    async def over(sock: socket.socket, budget: Budget) -> "Downstream":
        loop = asyncio.get_running_loop()
        _, client = await loop.connect_accepted_socket(lambda: Downstream(budget), sock)
        return client

    @property
    def is_uploading(self) -> bool:
        return self._awaiting is _Awaiting.BODY

    @property
    def is_stalled(self) -> bool:
        if not self.is_uploading or self._clock_stopped_at is not None:
            return False
        return self._deadline - time.monotonic() < BODY_SECONDS - STALLED_SECONDS

    @property
    def backlog_bytes(self) -> int:
        return self._buffered_bytes + self._upstream_bytes

    def pause_writing(self) -> None:
        super().pause_writing()
        self._budget.note_behind(self, is_behind=True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._budget.note_behind(self, is_behind=False)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._budget.admit(self)

    def data_received(self, data: bytes) -> None:
        if self.is_uploading:
            self._extend_deadline(len(data) / MIN_BODY_BYTES_PER_SECOND)
        # A byte now and then must not put a trickle ahead of real uploads.
        self._progress_bytes += len(data)
        if self._progress_bytes >= MIN_BODY_BYTES_PER_SECOND:
            self._progress_bytes = 0
            self._budget.note_progress(self)
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._parser.discard()
        self._budget.release(self)
        # A client that leaves must free its slot in the engine.
        if self._task:
            self._task.cancel()

    async def serve(self, handle: Callable[["Downstream", Request], Awaitable[None]]) -> None:
        if self._closed:
            return
        self._task = asyncio.current_task()
        try:
            while not self._is_refused and await self._exchange(handle):
                self._is_reused = True
                self._budget.expect_request(self)
            await self._linger()
        finally:
            self._task = None
            self.close()

    def refuse(self, reason: str) -> None:
        """For want of room, at any point of an exchange."""
        is_idle = self._awaiting is _Awaiting.REQUEST and self._parser.is_between_messages
        # A pool would take a response on its idle connection for that to its next request.
        if self.status is not None or (is_idle and self._is_reused):
            self._budget.release(self)
            self.close()
            return
        self._is_refused = True
        self._parser.discard()
        self.report(HttpError(HTTPStatus.SERVICE_UNAVAILABLE, f"the pod is overloaded: {reason}"))
        self._budget.linger(self)
        if self._task:
            self._task.cancel()

    def refuse_stalled_uploads(self, least_bytes: int) -> bool:
        return self._budget.refuse_stalled(least_bytes)

    def note_kept(self, size: int) -> None:
        """How much of the request's body is kept in memory."""
        self._kept_bytes = size
        self._note_memory()

    def note_upstream(self, size: int, *, has_grown: bool = False) -> None:
        """How much the engine's connection buffers for this client."""
        self._upstream_bytes = size
        self._note_memory(has_grown=has_grown)

    async def read(self) -> bytes:
        piece = await super().read()
        self.has_sent_all = not piece
        if self.has_sent_all:
            self._await_nothing()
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
        """Write the head of a response. After the `last` one, the client has to reconnect."""
        request, ours = self._request, list[Header]()
        is_http_1_0 = request is not None and request.is_http_1_0
        self.status, self._is_chunked = status, False
        self._await_nothing()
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
        if self.events is not None:
            self.events += piece.count(b"\n\n")
            # A comment only keeps the connection alive.
            if self.first_sent_at is None and not piece.startswith(b":"):
                self.first_sent_at = time.monotonic()
        self.write(chunk(piece) if self._is_chunked else piece)

    async def finish(self) -> None:
        if self._is_chunked:
            self.write(LAST_CHUNK)
        await self.flush()
        if self._resets:
            self._reset_on_close(False)

    def answer(
        self,
        status: int,
        body: bytes = b"",
        kind: str = "application/json",
        headers: Iterable[Header] = (),
    ) -> None:
        """A response of our own. The client's next attempt should be balanced anew."""
        headers = [*headers, (b"Content-Type", kind.encode())] if body else [*headers]
        if status in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.REQUEST_TIMEOUT):
            headers.append((b"Retry-After", b"%d" % RETRY_AFTER_SECONDS))
        self.begin(
            status, headers, None if status == HTTPStatus.NO_CONTENT else len(body), last=True
        )
        if self.takes_body(status):
            self.send(body)

    def report(self, error: HttpError) -> None:
        if self.status is None:
            self.answer(int(error.status), error.body)
        else:
            # Ending the response normally would make a broken stream look whole.
            log.info("a reply broke off: %s", error)
            self._stays = False

    async def _exchange(self, handle: Callable[["Downstream", Request], Awaitable[None]]) -> bool:
        """Whether another may follow."""
        self.status, self._awaiting = None, _Awaiting.REQUEST
        self.has_sent_all = self._stays = False
        self.first_sent_at = self.events = None
        idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.close)
        try:
            self._request = await self.read_head()
            idle.cancel()
            self._request_bytes = self._request.memory_bytes
            self._budget.note_progress(self)
            self._note_memory()
            if self._request.length == 0:
                self._await_nothing()
            else:
                self._await(_Awaiting.BODY, BODY_SECONDS)
            await handle(self, self._request)
        except HttpError as error:
            self.report(error)
        except asyncio.CancelledError:
            # Ours, from `refuse`, unless someone else has cancelled the task too.
            if not (self._is_refused and self._task and self._task.uncancel() == 0):
                raise
        finally:
            idle.cancel()
            self._request, self._request_bytes = None, 0
        return self._stays

    def _note_memory(self, *, has_grown: bool = False) -> None:
        self._budget.charge(self, self._request_bytes + self._kept_bytes + self.backlog_bytes)
        if has_grown:
            self._budget.enforce(self)

    def _await(self, part: _Awaiting, seconds: float) -> None:
        self._awaiting, self._clock_stopped_at = part, time.monotonic()
        self._deadline = self._clock_stopped_at + seconds

    def _await_nothing(self) -> None:
        self._awaiting = _Awaiting.NOTHING
        self._budget.protect(self)

    def _extend_deadline(self, seconds: float) -> None:
        latest = (self._clock_stopped_at or time.monotonic()) + BODY_SECONDS
        self._deadline = min(self._deadline + seconds, latest)

    async def _wait_for_data(self) -> None:
        if self._awaiting is _Awaiting.REQUEST and not self._parser.is_between_messages:
            self._await(_Awaiting.HEAD, HEAD_SECONDS)
        if self._awaiting in (_Awaiting.REQUEST, _Awaiting.NOTHING):
            await super()._wait_for_data()
            return
        now = time.monotonic()
        self._deadline += now - (self._clock_stopped_at or now)
        if now >= self._deadline:
            message = f"the request's {self._awaiting.name.lower()} arrived too slowly"
            raise HttpError(HTTPStatus.REQUEST_TIMEOUT, message)
        self._clock_stopped_at = None
        timer = asyncio.get_running_loop().call_later(self._deadline - now, self._news.set)
        try:
            await super()._wait_for_data()
        finally:
            timer.cancel()
            self._clock_stopped_at = time.monotonic()

    async def _linger(self) -> None:
        """Closing with bytes unread sends a reset, which can overtake the response."""
        if self._resets or self.transport.is_closing():
            return
        self._parser.discard()
        self._budget.linger(self)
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
