"""Connections to an engine, or to another sidecar: sending a request and reading its response."""

import asyncio
import socket
from collections import deque
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import urlsplit

from llmscaler.sidecar.http.connection import ClosedError, Connection, Deliver
from llmscaler.sidecar.http.downstream import Downstream
from llmscaler.sidecar.http.messages import (
    CHUNKED,
    LAST_CHUNK,
    WEBSOCKET,
    HttpError,
    Request,
    Response,
    chunk,
    content_length,
    head_bytes,
)
from llmscaler.sidecar.http.parsing import ResponseParser
from llmscaler.sidecar.proxy.bodies import Body

CONNECT_SECONDS = 5
# uvicorn closes an idle connection after 5 s, which would race with our next request.
IDLE_SECONDS = 2
PEEK_BYTES = 16 * 1024
# A machine that has gone closes no connection. The kernel asks after this much silence, and gives
# up after as many probes, a second apart.
KEEPALIVE_SECONDS = 5


class UnreachableError(HttpError):
    """No connection was made, so the request can go elsewhere."""

    def __init__(self, cause: OSError) -> None:
        message = f"the engine did not answer: {type(cause).__name__}"
        super().__init__(HTTPStatus.BAD_GATEWAY, message)


class Upstream(Connection[Response]):
    response: Response

    def __init__(self, origin: str) -> None:
        super().__init__(ResponseParser())
        self.origin = origin
        self._client: Downstream | None = None
        self._upload: asyncio.Task[None] | None = None
        self.peeked = b""
        self._has_sent_all = self._has_read_all = False

    @property
    def is_reusable(self) -> bool:
        return (
            self._has_sent_all
            and self._has_read_all
            and self.response.keep_alive
            and self._parser.is_between_messages
            and not self.transport.is_closing()
        )

    async def ask(self, request: Request, replaced: Mapping[str, str], body: Body) -> None:
        """Returns with the head of the response, which may come before the body has all gone."""
        self._has_sent_all = self._has_read_all = False
        self._client, self._upload, self.peeked = body.client, None, b""
        head = self._head(request, replaced, body.length)
        if body.is_whole and body.is_small:
            self.write(b"".join([head, *body.pieces]))
            # After an upgrade that it refused, there is no telling what a server expects.
            self._has_sent_all = not request.is_socket
        else:
            self.write(head)
            self._upload = asyncio.create_task(self._send_body(body, deque(body.pieces)))
        self.response = await self.read_head()
        while self.response.status < HTTPStatus.OK:
            if self.response.status == HTTPStatus.SWITCHING_PROTOCOLS:
                self._open_tunnel(request, body.client)
                return
            await self._skip_body()
            self.response = await self.read_head()

    async def peek(self, size: int = PEEK_BYTES) -> bytes:
        """The start of the response's body, which `relay` still delivers."""
        while len(self.peeked) < size and not self._has_read_all:
            self.peeked += await self.read()
        return self.peeked

    async def peek_to(self, mark: bytes, most: int) -> None:
        while mark not in self.peeked and len(self.peeked) < most and not self._has_read_all:
            self.peeked += await self.read()

    async def relay(self, client: Downstream, deliver: Deliver) -> None:
        if self.peeked:
            peeked, self.peeked = self.peeked, b""
            deliver(peeked)
            del peeked
        if not self._has_read_all:
            await self.pipe(client, deliver)

    async def read(self) -> bytes:
        piece = await super().read()
        self._has_read_all = not piece
        return piece

    def close(self) -> None:
        """With a response unfinished, this is what makes the engine stop."""
        if self._upload:
            self._upload.cancel()
        self.leave_client()
        super().close()

    def leave_client(self) -> None:
        if self._client:
            self._client.note_upstream(0)
        self._client = None

    def _note_memory(self, *, has_grown: bool = False) -> None:
        if self._client:
            self._client.note_upstream(self._buffered_bytes, has_grown=has_grown)

    def _head(self, request: Request, replaced: Mapping[str, str], length: int | None) -> bytes:
        host = request.values.get(b"host") or self.origin.removeprefix("http://").encode()
        ours = [(b"Host", host), *((n.encode(), v.encode()) for n, v in replaced.items())]
        headers = ours + request.end_to_end(without=[name.lower() for name, _ in ours])
        if request.is_socket:
            headers += WEBSOCKET
        elif length is None:
            headers.append(CHUNKED)
        elif length or request.method not in (b"GET", b"HEAD"):
            headers.append(content_length(length))
        return head_bytes(b"%b %b HTTP/1.1" % (request.method, request.target), headers)

    async def _send_body(self, body: Body, kept: deque[bytes]) -> None:
        def send(piece: bytes) -> None:
            body.bytes_sent += len(piece)
            self.write(chunk(piece) if body.length is None else piece)

        while kept:
            send(kept.popleft())
            await self.flush()
        try:
            if not body.is_whole:
                await body.client.pipe(self, send)
        except HttpError as error:
            # The client's fault, and it ends the wait for the engine's response.
            self._parser.fail(error)
            self.transport.abort()
            return
        if body.length is None:
            self.write(LAST_CHUNK)
        self._has_sent_all = True

    async def _skip_body(self) -> None:
        if await super().read():
            raise self._parser.malformed("an interim reply has a body")

    def _open_tunnel(self, request: Request, client: Downstream) -> None:
        """The only place where bytes that we have not parsed go to an engine."""
        if not (request.is_socket and self.response.is_socket):
            raise self._parser.malformed("it switches to a protocol that was not asked for")
        self._upload = asyncio.create_task(self._send_frames(client))

    async def _send_frames(self, client: Downstream) -> None:
        try:
            await client.pipe(self, self.write)
        except HttpError:
            self.transport.abort()


class Pool:
    def __init__(self) -> None:
        self._idle: dict[str, dict[Upstream, asyncio.TimerHandle]] = {}

    async def ask(
        self, origin: str, request: Request, replaced: Mapping[str, str], body: Body
    ) -> Upstream:
        """The caller gives the connection back."""
        # A used connection may be closing as we write: uvicorn closes one after a 500, with no
        # word of it. So only a request that can be sent again takes that risk.
        if body.is_whole and (upstream := self._take(origin)):
            try:
                return await _asked(upstream, request, replaced, body)
            except ClosedError as error:
                if error.mid_message:
                    raise
        return await _asked(await _connect(origin), request, replaced, body)

    def give_back(self, upstream: Upstream) -> None:
        if not upstream.is_reusable:
            upstream.close()
            return
        upstream.leave_client()
        timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._drop, upstream)
        self._idle.setdefault(upstream.origin, {})[upstream] = timer

    def close(self) -> None:
        for upstream in [each for idle in self._idle.values() for each in idle]:
            self._drop(upstream)

    def _take(self, origin: str) -> Upstream | None:
        while idle := self._idle.get(origin):
            upstream = next(reversed(idle))
            self._remove(upstream)
            if upstream.is_reusable:
                return upstream
            upstream.close()
        return None

    def _drop(self, upstream: Upstream) -> None:
        self._remove(upstream)
        upstream.close()

    def _remove(self, upstream: Upstream) -> None:
        idle = self._idle[upstream.origin]
        idle.pop(upstream).cancel()
        if not idle:
            del self._idle[upstream.origin]


async def _connect(origin: str) -> Upstream:
    url = urlsplit(origin)
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            _, upstream = await asyncio.get_running_loop().create_connection(
                lambda: Upstream(origin), url.hostname or "", url.port or 80
            )
    except OSError as error:
        raise UnreachableError(error) from error
    if not upstream.transport.is_closing():
        sock = upstream.transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, KEEPALIVE_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    return upstream


async def _asked(
    upstream: Upstream, request: Request, replaced: Mapping[str, str], body: Body
) -> Upstream:
    try:
        await upstream.ask(request, replaced, body)
    except BaseException:
        upstream.close()
        raise
    return upstream
