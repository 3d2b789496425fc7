"""The proxy in front of an engine."""

import asyncio
import hmac
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp
from aiohttp import hdrs, web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from llmscaler.engines.base import Engine
from llmscaler.sidecar.ageing import AgeingServer
from llmscaler.sidecar.bodies import Body, read_body
from llmscaler.sidecar.traffic import Traffic
from llmscaler.sidecar.valve import DETOUR_HEADER, OverflowedError, Route, Valve

log = logging.getLogger(__name__)

MAX_HEADER_BYTES = 64 * 1024
RESEND_SECONDS = 0.1
RETRY_AFTER_SECONDS = 5

_HOP_BY_HOP = {
    "connection",
    "expect",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
}


@dataclass(frozen=True)
class Role:
    """Where the sidecar and the activator differ."""

    # Engines that guard only some routes with their API key leave the others to us.
    api_key: str | None = None
    on_turned_away: Callable[[], None] = lambda: None
    # Answers passive paths while there is no upstream.
    stand_in: Callable[[str], web.Response] | None = None
    upstreams_come_and_go: bool = False


class Proxy:
    def __init__(self, engine: Engine, traffic: Traffic, valve: Valve, role: Role) -> None:
        self._engine = engine
        self._traffic = traffic
        self._valve = valve
        self._role = role
        self._server = AgeingServer(
            self._handle,
            # A client that leaves must free its slot in the engine.
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            max_field_size=MAX_HEADER_BYTES,
        )
        traffic.server = self._server
        self._session = aiohttp.ClientSession(
            # uvicorn closes an idle connection after 5 s, which would race with our next request.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=5),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=(
                hdrs.ACCEPT,
                hdrs.ACCEPT_ENCODING,
                hdrs.CONTENT_TYPE,
                hdrs.USER_AGENT,
            ),
            max_field_size=MAX_HEADER_BYTES,
        )

    @asynccontextmanager
    async def listening(self, host: str | None, port: int) -> AsyncIterator[None]:
        runner = web.ServerRunner(self._server, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port, backlog=2048).start()
            yield
        finally:
            await runner.cleanup()
            await self._session.close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        # Matched as it was sent, so no spelling can mean one path here and another upstream.
        path = request.rel_url.raw_path
        if self._engine.inference_paths.fullmatch(path):
            if self._engine.unguarded_paths.fullmatch(path) and not self._has_key(request):
                return _error(401, "the API key is missing or wrong")
            with self._traffic.serving():
                response = await self._or_error(self._infer(request))
            self._traffic.replies_by_status[response.status] += 1
            return response
        if not self._engine.passive_paths.fullmatch(path):
            return _error(404, "llmscaler does not pass this path to the engine")
        return await self._or_error(self._look(request))

    def _has_key(self, request: web.BaseRequest) -> bool:
        if not self._role.api_key:
            return True
        offered = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")[2]
        return hmac.compare_digest(offered.encode(errors="replace"), self._role.api_key.encode())

    async def _or_error(self, attempt: Awaitable[web.StreamResponse]) -> web.StreamResponse:
        try:
            return await attempt
        except OverflowedError as error:
            return _error(503, f"the model cannot take requests yet: {error}")
        except aiohttp.ClientError as error:
            return _error(502, f"the engine did not answer: {type(error).__name__}")

    async def _look(self, request: web.BaseRequest) -> web.StreamResponse:
        """Past the queue: a gateway whose health check hung in it would mark the model down."""
        deadline = self._deadline()
        while origin := self._valve.any_origin():
            if answer := await self._attempt(request, Route(origin), None, deadline):
                return await self._relay(request, *answer)
            await asyncio.sleep(RESEND_SECONDS)
        assert self._role.stand_in
        return self._role.stand_in(request.rel_url.raw_path)

    async def _infer(self, request: web.BaseRequest) -> web.StreamResponse:
        deadline = self._deadline()
        if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        with ExitStack() as kept:
            body = await read_body(request, self._valve, kept)
            size = len(body) if isinstance(body, bytes) else request.content_length
            path, may_detour = request.rel_url.raw_path, DETOUR_HEADER not in request.headers
            while True:
                route = await self._valve.next_route(path, deadline, may_detour=may_detour)
                # No await between the two: whoever shuts the valve then sees an exact count.
                with (
                    self._traffic.detouring()
                    if route.detour
                    else self._traffic.forwarding(size or 0, route.rank)
                ):
                    if answer := await self._attempt(request, route, body, deadline):
                        body = None
                        kept.close()
                        is_work = answer[0].ok and not route.detour
                        return await self._relay(request, *answer, is_work=is_work)
                if not route.detour:
                    self._role.on_turned_away()
                await asyncio.sleep(RESEND_SECONDS)

    async def _attempt(
        self, request: web.BaseRequest, route: Route, body: Body, deadline: float
    ) -> tuple[aiohttp.ClientResponse, bytes] | None:
        """The reply and what has been read of it, or None if the request should be sent again."""
        may_retry = asyncio.get_running_loop().time() < deadline
        try:
            reply = await self._send(request, route, body)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            if may_retry and (route.detour or self._role.upstreams_come_and_go):
                return None
            raise
        if reply.status != web.HTTPServiceUnavailable.status_code:
            return reply, b""
        refusal = await reply.read()
        still_have_body = body is None or isinstance(body, bytes)
        if may_retry and still_have_body and self._engine.turned_away_by_resize(refusal):
            return None
        return reply, refusal

    def _deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._valve.max_seconds

    async def _send(
        self, request: web.BaseRequest, route: Route, body: Body
    ) -> aiohttp.ClientResponse:
        headers = _end_to_end(request.headers)
        headers.update(route.headers)
        if body is None:
            headers.popall(hdrs.CONTENT_LENGTH, None)
        return await self._session.request(
            request.method,
            URL(route.origin + request.rel_url.raw_path_qs, encoded=True),
            headers=headers,
            data=body,
            allow_redirects=False,
        )

    async def _relay(
        self,
        request: web.BaseRequest,
        reply: aiohttp.ClientResponse,
        already_read: bytes,
        *,
        is_work: bool = False,
    ) -> web.StreamResponse:
        response = web.StreamResponse(status=reply.status, headers=_end_to_end(reply.headers))
        if self._traffic.moving_clients or self._server.is_old(request.protocol):
            response.force_close()
        try:
            await response.prepare(request)
            if already_read:
                await response.write(already_read)
            count = 0
            async for chunk in reply.content.iter_any():
                if is_work:
                    count += 1
                    self._traffic.note_chunk(count, chunk)
                await response.write(chunk)
            await response.write_eof()
        except (aiohttp.ClientError, ConnectionError) as error:
            # Ending the response normally would make a broken stream look whole.
            log.info("a reply to %s broke off: %r", request.rel_url.raw_path, error)
            if request.transport:
                request.transport.close()
        finally:
            # Closes the connection if the reply is unfinished, which makes the engine stop.
            reply.release()
        return response


def _error(status: int, message: str) -> web.Response:
    error = {"message": message, "type": "llmscaler", "param": None, "code": status}
    response = web.json_response({"error": error}, status=status)
    if status == web.HTTPServiceUnavailable.status_code:
        response.headers[hdrs.RETRY_AFTER] = str(RETRY_AFTER_SECONDS)
    # The client's next attempt should be balanced anew.
    response.force_close()
    return response


def _end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    named = headers.get(hdrs.CONNECTION, "").lower().replace(" ", "").split(",")
    dropped = _HOP_BY_HOP.union(named)
    return CIMultiDict(item for item in headers.items() if item[0].lower() not in dropped)
