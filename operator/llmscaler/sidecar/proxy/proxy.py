"""The proxy before an engine: who may pass, how requests are counted, and when one is resent."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from http import HTTPStatus

from llmscaler.api.load import DECODE, DECODE_PATH, KEY_CHECK
from llmscaler.engines.base import Engine
from llmscaler.protocol.admission import Ticket
from llmscaler.sidecar.api_keys import ApiKeys, EngineKey
from llmscaler.sidecar.http.connection import Deliver
from llmscaler.sidecar.http.downstream import Downstream
from llmscaler.sidecar.http.limits import PROXY_LIMITS, Limits
from llmscaler.sidecar.http.messages import HttpError, Request
from llmscaler.sidecar.proxy import marks
from llmscaler.sidecar.proxy.base import BaseProxy, PathKind, wrong_key
from llmscaler.sidecar.proxy.bodies import Body
from llmscaler.sidecar.proxy.intake import Intake
from llmscaler.sidecar.proxy.metrics_page import CONTENT_TYPE, MetricsPage
from llmscaler.sidecar.proxy.queue import FAILOVER_KEY, RequestQueue, Route
from llmscaler.sidecar.proxy.tracker import OPENING_CHUNKS, RequestTracker
from llmscaler.sidecar.proxy.upstream import UnreachableError, Upstream

RESEND_SECONDS = 0.1
HEALTH_PATHS = ("/health", "/ping", "/live")
METRICS = b"GET", "/metrics"
# A key that passes here passes everywhere.
GUARDED_PATH = "/v1/completions"
# Its stream opens before the engine has seen the request.
EAGER_PATH = "/v1/responses"


@dataclass(frozen=True)
class ProxyOptions:
    # Engines that guard only some routes with their API key leave the others to us.
    keys: ApiKeys = field(default_factory=lambda: ApiKeys("", None))
    engine_key: EngineKey | None = None
    metrics_page: MetricsPage | None = None
    is_serving: Callable[[], bool] = lambda: True
    on_turned_away: Callable[[], None] = lambda: None
    extra_paths: Sequence[str] = ()
    limits: Limits = PROXY_LIMITS


class Proxy(BaseProxy):
    def __init__(
        self,
        engine: Engine,
        tracker: RequestTracker,
        queue: RequestQueue,
        intake: Intake,
        options: ProxyOptions,
    ) -> None:
        super().__init__(engine, tracker, options.extra_paths, options.limits)
        self._queue = queue
        self._intake = intake
        self._options = options

    async def _handle(self, client: Downstream, request: Request) -> None:
        if (mark := marks.mark_of(request)) is None:
            self._tracker.note_direct_call()
        elif mark.uid not in ("", self._intake.uid):
            marks.refuse(client)
            return
        if (kind := self._kind_of(request)) is PathKind.ROOT:
            self._answer_health(client)
            return
        if (page := self._options.metrics_page) and (request.method, request.path) == METRICS:
            self._answer_metrics(client, await page.read())
            return
        path = GUARDED_PATH if mark and mark.flag == KEY_CHECK else request.path
        await self._check_key(request, path, kind)
        body = Body(client, request)
        if kind is PathKind.PASSIVE or (mark and (mark.flag, path) == (DECODE, DECODE_PATH)):
            with body.answering(request):
                await self._pass_passive(request, body)
        elif mark is None:
            with self._tracker.serving_directly():
                await self._count(request, body, may_refuse=False)
        elif mark.flag:
            await self._count(request, body, may_refuse=False)
        elif not (self._intake.has_room() and await self._count(request, body, may_refuse=True)):
            self._intake.note_refusal()
            marks.refuse(client)

    def _answer_health(self, client: Downstream) -> None:
        if not self._options.is_serving():
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, "the engine does not serve")
        client.answer(HTTPStatus.OK)

    def _answer_metrics(self, client: Downstream, page: bytes) -> None:
        headers = [(b"Content-Type", CONTENT_TYPE.encode())]
        client.begin(HTTPStatus.OK, headers, len(page), last=self._tracker.moving_clients)
        client.send(page)

    async def _check_key(self, request: Request, path: str, kind: PathKind) -> None:
        keys, unguarded = self._options.keys, self._engine.unguarded_paths
        if not keys.current or request.is_preflight or await keys.accepts(request.bearer):
            return
        if kind is PathKind.EXTRA or unguarded.fullmatch(path) or unguarded.fullmatch(request.path):
            raise wrong_key()

    async def _count(self, request: Request, body: Body, *, may_refuse: bool) -> bool:
        """Whether the client has been answered."""
        try:
            with self._tracker.serving(), self._tracker.receiving(body), body.answering(request):
                await (self._pass_once if may_refuse else self._pass_inference)(request, body)
        finally:
            if status := body.client.status:
                self._tracker.responses_by_status[int(status)] += 1
        return bool(status)

    async def _keep(self, body: Body) -> None:
        queue = self._queue
        # A latency target prices a request by its size, and a declared length may never be sent.
        if body.is_small or queue.resizing or not queue.is_open or self._tracker.timing.target:
            await body.keep(queue.bodies, can_go_now=lambda: queue.is_open)

    async def _pass_passive(self, request: Request, body: Body) -> None:
        """Past the queue: a gateway whose health check hung in it would mark the model down."""
        await self._keep(body)
        if await self._attempt(request, body, Route(self._queue.origin), may_retry=body.is_whole):
            return
        if request.path not in HEALTH_PATHS:
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, "the engine is resizing")
        # The pod still takes requests.
        self._answer_health(body.client)

    async def _pass_once(self, request: Request, body: Body) -> None:
        """The balancer has kept the body, and knows better where else to send it."""
        route = self._queue.route(request.path, may_fail_over=False)
        assert route
        with (
            self._intake.admitted(request.length or 0) as ticket,
            self._tracker.forwarding(body, route.rank),
        ):
            if body.is_small:
                await self._keep(body)
            try:
                if not await self._attempt(request, body, route, ticket, may_retry=True):
                    self._options.on_turned_away()
            except UnreachableError:
                pass

    async def _pass_inference(self, request: Request, body: Body) -> None:
        await self._keep(body)
        is_first_hop = marks.mark_of(request) is None and FAILOVER_KEY not in request.values
        with self._tracker.timing.timing(body) if is_first_hop else nullcontext():
            await self._queue_and_send(request, body)

    async def _queue_and_send(self, request: Request, body: Body) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._queue.max_seconds
        may_fail_over = FAILOVER_KEY not in request.values
        while True:
            route = await self._queue.next_route(
                request.path, deadline, may_fail_over=may_fail_over
            )
            # No await before it is counted: whoever closes the queue then sees an exact count.
            body.placed_at = time.monotonic()
            send = self._fail_over if route.is_failover else self._forward
            if await send(request, body, route, has_time=clock() < deadline):
                return
            await asyncio.sleep(RESEND_SECONDS)

    async def _forward(self, request: Request, body: Body, route: Route, *, has_time: bool) -> bool:
        with (
            self._tracker.forwarding(body, route.rank),
            self._intake.admitted(body.size) as ticket,
        ):
            may_retry = has_time and body.is_whole
            try:
                if await self._attempt(request, body, route, ticket, may_retry=may_retry):
                    return True
            finally:
                body.waited_in_engine = ticket.waited
        self._options.on_turned_away()
        return False

    async def _fail_over(
        self, request: Request, body: Body, route: Route, *, has_time: bool
    ) -> bool:
        try:
            with self._tracker.failing_over():
                may_retry = has_time and body.is_whole
                return await self._attempt(request, body, route, may_retry=may_retry)
        except UnreachableError:
            if has_time:
                return False
            raise

    async def _attempt(
        self,
        request: Request,
        body: Body,
        route: Route,
        ticket: Ticket | None = None,
        *,
        may_retry: bool,
    ) -> bool:
        """Whether the client has its response. If not, a resize has turned the request away."""
        client = body.client
        headers, key = route.headers, self._options.engine_key
        if key and not route.is_failover:
            headers = {**headers, **key.in_place_of(request.bearer)}
        upstream = await self._pool.ask(route.origin, request, headers, body)
        try:
            if may_retry and await self._is_turned_away(upstream, client):
                return False
            body.forget()
            deliver = self._counting_delivery(request, upstream, client, ticket) if ticket else None
            await self._relay.whole(upstream, client, deliver)
            return True
        finally:
            self._pool.give_back(upstream)

    async def _is_turned_away(self, upstream: Upstream, client: Downstream) -> bool:
        status = upstream.response.status
        if status != HTTPStatus.SERVICE_UNAVAILABLE or not client.takes_body(status):
            return False
        return self._engine.turned_away_by_resize(await upstream.peek())

    def _counting_delivery(
        self, request: Request, upstream: Upstream, client: Downstream, ticket: Ticket
    ) -> Deliver | None:
        # A socket's frames are no sign of life: the API process alone answers a ping.
        is_success = HTTPStatus.OK <= upstream.response.status < HTTPStatus.BAD_REQUEST
        if request.is_preflight or not is_success:
            self._intake.note_output(ticket)
            return None
        ticket.is_streamed = True
        count, opening = 0, OPENING_CHUNKS if request.path == EAGER_PATH else 0

        def deliver(piece: bytes) -> None:
            nonlocal count
            client.send(piece)
            self._relay.fairness.note_read(upstream.transport)
            count += 1
            self._tracker.note_chunk(count, piece)
            if ticket.in_prefill and count > opening and not piece.startswith(b":"):
                self._intake.note_output(ticket)

        return deliver
