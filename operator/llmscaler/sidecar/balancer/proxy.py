"""A request's way through a balancer: its key, the queue, and another engine if one fails."""

import asyncio
import json
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Literal

from llmscaler.api.load import FINAL
from llmscaler.engines.base import UNREADABLE, Engine
from llmscaler.protocol.affinity import MAX_BODY_BYTES, Conversations
from llmscaler.sidecar.balancer.keys import KeyCheck
from llmscaler.sidecar.balancer.members import Member, Members
from llmscaler.sidecar.balancer.metrics import BalancerMetrics
from llmscaler.sidecar.balancer.queue import BalancerQueue, Place, Waiter
from llmscaler.sidecar.http.downstream import Downstream
from llmscaler.sidecar.http.limits import PROXY_LIMITS
from llmscaler.sidecar.http.messages import HttpError, Request
from llmscaler.sidecar.proxy.base import BaseProxy, PathKind, wrong_key
from llmscaler.sidecar.proxy.bodies import Body
from llmscaler.sidecar.proxy.marks import Mark, is_refusal
from llmscaler.sidecar.proxy.tracker import RequestTracker
from llmscaler.sidecar.proxy.upstream import UnreachableError, Upstream

# The request itself may be what kills them.
MOST_ENGINES_FAILED = 3
# Before the same engine is tried again: time for its sidecar to notice that it has gone.
SAME_ENGINE_SECONDS = 1.0

# Only with "failed" has an engine had the request.
Cause = Literal["refused", "unreachable", "key", "busy", "failed"]

_ERROR_EVENT = re.compile(rb'data: ?(\{"error".*)')


@dataclass(frozen=True)
class Parts:
    members: Members
    queue: BalancerQueue
    metrics: BalancerMetrics
    # None lets every request wait, and leaves its key to the engine.
    keys: KeyCheck | None
    # The body of a passive path's response while no engine serves.
    stand_in: Callable[[str], bytes]


class BalancerProxy(BaseProxy):
    def __init__(
        self, engine: Engine, tracker: RequestTracker, extra_paths: Sequence[str], parts: Parts
    ) -> None:
        super().__init__(engine, tracker, extra_paths, PROXY_LIMITS)
        self._parts = parts
        self._conversations = Conversations()
        self._passive_turn = 0

    async def _handle(self, client: Downstream, request: Request) -> None:
        if (kind := self._kind_of(request)) is PathKind.ROOT:
            client.answer(HTTPStatus.OK)
            return
        body = Body(client, request)
        if kind is PathKind.PASSIVE:
            with body.answering(request):
                await self._pass_passive(request, body)
            return
        await self._check_key(request)
        try:
            with self._tracker.serving(), self._tracker.receiving(body), body.answering(request):
                await self._pass(request, body, kind)
        finally:
            if client.status:
                self._parts.metrics.note_reply(client.status)

    async def _check_key(self, request: Request) -> None:
        keys, authorization = self._parts.keys, request.values.get(b"authorization", b"")
        if keys and not (request.is_preflight or await keys.passes(authorization)):
            self._parts.metrics.note_reply(HTTPStatus.UNAUTHORIZED)
            raise wrong_key()

    async def _pass_passive(self, request: Request, body: Body) -> None:
        """Past the queue: a gateway whose health check hung in it would mark the model down."""
        await body.keep(self._parts.queue.bodies, can_go_now=lambda: False)
        serving = self._parts.members.serving
        self._passive_turn += 1
        for index in range(min(len(serving), MOST_ENGINES_FAILED)):
            member = serving[(self._passive_turn + index) % len(serving)]
            try:
                upstream = await self._ask(member, request, body, FINAL)
            except HttpError:
                continue
            try:
                if upstream.response.status < HTTPStatus.BAD_GATEWAY:
                    await self._relay(upstream, body.client)
                    return
            finally:
                self._pool.give_back(upstream)
        if models := self._parts.stand_in(request.path):
            await self._check_key(request)
        body.client.answer(HTTPStatus.OK, models)

    async def _pass(self, request: Request, body: Body, kind: PathKind) -> None:
        queue, metrics = self._parts.queue, self._parts.metrics
        await body.keep(queue.bodies, queue.can_go_now)
        affinity = None
        if kind is PathKind.INFERENCE and body.is_whole and 0 < body.size <= MAX_BODY_BYTES:
            affinity = self._conversations.affinity_of(b"".join(body.pieces))
        waiter = Waiter(time.monotonic(), body.length or 0, affinity)
        # Nothing says that a user's own route can be called twice.
        may_fail = MOST_ENGINES_FAILED - 1 if kind is PathKind.INFERENCE else 0
        cause: Cause | None = None
        while True:
            async with queue.place(waiter, is_new=cause is None) as place:
                if cause is None:
                    metrics.note_wait(time.monotonic() - waiter.arrived)
                with self._tracker.forwarding(body, None):
                    cause = await self._attempt(request, body, waiter, place, may_fail=may_fail > 0)
            if cause is None:
                return
            metrics.note_retry(cause)
            if cause != "refused":
                waiter.tried.add(place.member)
            if cause == "failed":
                may_fail -= 1
                waiter.waits_since = time.monotonic()
                if not self._has_another(waiter, place):
                    await asyncio.sleep(SAME_ENGINE_SECONDS)

    async def _attempt(
        self, request: Request, body: Body, waiter: Waiter, place: Place, *, may_fail: bool
    ) -> Cause | None:
        """Why the request must be sent again, if it must."""
        member, is_final = place.member, place.is_final or not body.is_whole
        try:
            upstream = await self._ask(member, request, body, FINAL if is_final else "")
        except UnreachableError:
            member.serves = False
            return "unreachable"
        except HttpError:
            if may_fail and body.is_whole:
                return "failed"
            raise
        try:
            if body.is_whole and is_refusal(upstream.response):
                member.note_refusal()
                member.serves &= not is_final
                return "refused"
            cause = _fault(upstream, has_another=self._has_another(waiter, place))
            if body.is_whole and cause and (cause != "failed" or may_fail):
                return cause
            member.note_output(place.ticket)
            self._parts.queue.dispatch()
            body.forget()
            await self._relay(upstream, body.client)
            return None
        finally:
            self._pool.give_back(upstream)

    def _has_another(self, waiter: Waiter, place: Place) -> bool:
        others = (each for each in self._parts.members.listed if each is not place.member)
        return any(each.serves and each not in waiter.tried for each in others)

    async def _ask(self, member: Member, request: Request, body: Body, flag: str) -> Upstream:
        """Returns with the first byte of the body: engines send a 200 before they begin."""
        headers, upstream = Mark(member.uid, flag).headers, None
        try:
            async with member.unless_lost():
                upstream = await self._pool.ask(member.origin, request, headers, body)
                status = upstream.response.status
                if status >= HTTPStatus.OK and body.client.takes_body(status):
                    await upstream.peek(1)
        except BaseException as error:
            if upstream:
                upstream.close()
            if isinstance(error, TimeoutError):
                raise HttpError(HTTPStatus.BAD_GATEWAY, "the engine's pod has gone") from None
            raise
        return upstream


def _fault(upstream: Upstream, *, has_another: bool) -> Cause | None:
    status = _status_of_first_event(upstream.peeked) or upstream.response.status
    # While a key is being changed, engines disagree.
    if status == HTTPStatus.UNAUTHORIZED and has_another:
        return "key"
    if status == HTTPStatus.TOO_MANY_REQUESTS and has_another:
        return "busy"
    # The same engine would answer the same, unless it was away.
    is_away = status in (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)
    is_error = status == HTTPStatus.INTERNAL_SERVER_ERROR
    return "failed" if is_away or (is_error and has_another) else None


def _status_of_first_event(piece: bytes) -> int | None:
    if not (event := _ERROR_EVENT.match(piece)):
        return None
    try:
        return int(json.loads(event[1])["error"]["code"])
    except UNREADABLE:
        return HTTPStatus.INTERNAL_SERVER_ERROR
