"""Which requests pass, where they go, how they are counted, and when they are sent again."""

import asyncio
import hmac
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus

from llmscaler.api import extra_paths
from llmscaler.engines.base import Engine
from llmscaler.sidecar.http.connection import Deliver
from llmscaler.sidecar.http.downstream import Downstream
from llmscaler.sidecar.http.fairness import ReadFairness
from llmscaler.sidecar.http.limits import PROXY_LIMITS, Budget, Limits, within_descriptors
from llmscaler.sidecar.http.listener import accepting
from llmscaler.sidecar.http.messages import HttpError, Request
from llmscaler.sidecar.proxy.bodies import Body
from llmscaler.sidecar.proxy.queue import FAILOVER_HEADER, QueueLimitError, RequestQueue, Route
from llmscaler.sidecar.proxy.tracker import RequestTracker
from llmscaler.sidecar.proxy.upstream import Pool, UnreachableError, Upstream

RESEND_SECONDS = 0.1
# What cloud load balancers check unless they are told otherwise.
ROOT_PATH = "/"
HEALTH_PATHS = ("/health", "/ping", "/live")

_FAILOVER_KEY = FAILOVER_HEADER.lower().encode()


@dataclass(frozen=True)
class ProxyOptions:
    """Where the sidecar and the activator differ."""

    # Engines that guard only some routes with their API key leave the others to us.
    api_key: str | None = None
    is_serving: Callable[[], bool] = lambda: True
    on_turned_away: Callable[[], None] = lambda: None
    # The body of a passive path's response while there is no upstream.
    stand_in: Callable[[str], bytes] | None = None
    upstreams_come_and_go: bool = False
    extra_paths: Sequence[str] = ()
    limits: Limits = PROXY_LIMITS


class Proxy:
    def __init__(
        self, engine: Engine, tracker: RequestTracker, queue: RequestQueue, options: ProxyOptions
    ) -> None:
        self._engine = engine
        self._tracker = tracker
        self._queue = queue
        self._options = options
        self._budget = Budget(within_descriptors(options.limits))
        self._pool = Pool()
        self._fairness = ReadFairness()

    @asynccontextmanager
    async def listening(self, host: str | None, port: int) -> AsyncIterator[None]:
        try:
            async with accepting(host, port, self._serve, self._budget.limits.accepted_at_once):
                yield
        finally:
            self._pool.close()

    async def _serve(self, sock: socket.socket) -> None:
        client = await Downstream.over(sock, self._budget)
        with self._tracker.connected(client.transport):
            await client.serve(self._handle)

    async def _handle(self, client: Downstream, request: Request) -> None:
        # Matched as it was sent, so no spelling can mean one path here and another upstream.
        engine, path = self._engine, request.path
        if path == ROOT_PATH and request.method in (b"GET", b"HEAD") and not request.is_socket:
            self._answer_health(client)
            return
        own_paths = engine.socket_paths if request.is_socket else engine.inference_paths
        is_passive = not request.is_socket and bool(engine.passive_paths.fullmatch(path))
        is_extra = not (is_passive or own_paths.fullmatch(path))
        if is_extra and not extra_paths.is_among(path, self._options.extra_paths):
            message = "llmscaler does not pass this path to the engine: see engine.extraPaths"
            raise HttpError(HTTPStatus.NOT_FOUND, message)
        if (is_extra or engine.unguarded_paths.fullmatch(path)) and not self._may_pass(request):
            raise HttpError(HTTPStatus.UNAUTHORIZED, "the API key is missing or wrong")
        body = Body(client, request)
        if is_passive:
            await self._pass(request, body, is_passive=True)
            return
        try:
            with self._tracker.serving(), self._tracker.receiving(body):
                await self._pass(request, body, is_passive=False)
        finally:
            if client.status:
                self._tracker.responses_by_status[int(client.status)] += 1

    def _answer_health(self, client: Downstream) -> None:
        if not self._options.is_serving():
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, "the engine does not serve")
        client.answer(HTTPStatus.OK)

    def _may_pass(self, request: Request) -> bool:
        if not self._options.api_key or request.is_preflight:
            return True
        offered = request.values.get(b"authorization", b"").partition(b" ")[2]
        return hmac.compare_digest(offered, self._options.api_key.encode())

    async def _pass(self, request: Request, body: Body, *, is_passive: bool) -> None:
        deadline = asyncio.get_running_loop().time() + self._queue.max_seconds
        client = body.client
        client.invite_body(request)
        try:
            await body.keep(self._queue)
            await (self._pass_passive if is_passive else self._pass_inference)(
                request, body, deadline
            )
        except QueueLimitError as error:
            message = f"the model cannot take requests yet: {error}"
            client.report(HttpError(HTTPStatus.SERVICE_UNAVAILABLE, message))
        except HttpError as error:
            client.report(error)
        finally:
            body.forget()

    async def _pass_passive(self, request: Request, body: Body, deadline: float) -> None:
        """Past the queue: a gateway whose health check hung in it would mark the model down."""
        for origin in self._queue.all_origins():
            if await self._attempt(request, body, Route(origin), deadline, is_work=False):
                return
        if self._options.stand_in:
            body.client.answer(HTTPStatus.OK, self._options.stand_in(request.path))
        elif request.path in HEALTH_PATHS:
            # The engine is resizing, and the pod still takes requests.
            self._answer_health(body.client)
        else:
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, "the engine is resizing")

    async def _pass_inference(self, request: Request, body: Body, deadline: float) -> None:
        may_fail_over = _FAILOVER_KEY not in request.values
        while True:
            route = await self._queue.next_route(
                request.path, deadline, may_fail_over=may_fail_over
            )
            # No await between the two: whoever closes the queue then sees an exact count.
            with (
                self._tracker.failing_over()
                if route.is_failover
                else self._tracker.forwarding(body, route.rank)
            ):
                is_work = not (route.is_failover or request.is_preflight)
                if await self._attempt(request, body, route, deadline, is_work=is_work):
                    return
            if not route.is_failover:
                self._options.on_turned_away()
            await asyncio.sleep(RESEND_SECONDS)

    async def _attempt(
        self, request: Request, body: Body, route: Route, deadline: float, *, is_work: bool
    ) -> bool:
        """Whether the client has its response. If not, the request should be sent again."""
        may_retry = asyncio.get_running_loop().time() < deadline
        try:
            upstream = await self._pool.ask(route.origin, request, route.headers, body)
        except UnreachableError:
            if may_retry and (route.is_failover or self._options.upstreams_come_and_go):
                return False
            raise
        try:
            if may_retry and body.is_whole and await self._is_turned_away(upstream, body.client):
                return False
            body.forget()
            await self._relay(upstream, body.client, is_work=is_work)
            return True
        finally:
            self._pool.give_back(upstream)

    async def _is_turned_away(self, upstream: Upstream, client: Downstream) -> bool:
        status = upstream.response.status
        if status != HTTPStatus.SERVICE_UNAVAILABLE or not client.takes_body(status):
            return False
        return self._engine.turned_away_by_resize(await upstream.peek())

    async def _relay(self, upstream: Upstream, client: Downstream, *, is_work: bool) -> None:
        response = upstream.response
        client.begin(
            response.status,
            response.end_to_end(),
            response.length,
            last=self._tracker.moving_clients,
        )
        if client.takes_body(response.status):
            # A socket's frames are no sign of life: the API process alone answers a ping.
            is_sign = is_work and HTTPStatus.OK <= response.status < HTTPStatus.BAD_REQUEST
            await upstream.relay(client, self._delivery(upstream, client, is_sign=is_sign))
        await client.finish()

    def _delivery(self, upstream: Upstream, client: Downstream, *, is_sign: bool) -> Deliver:
        count = 0

        def deliver(piece: bytes) -> None:
            nonlocal count
            client.send(piece)
            self._fairness.note_read(upstream.transport)
            if is_sign:
                count += 1
                self._tracker.note_chunk(count, piece)

        return deliver
