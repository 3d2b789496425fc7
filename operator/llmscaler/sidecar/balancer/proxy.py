"""What a balancer does with each kind of request, and what it reads in one."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from pydantic_core import from_json

from llmscaler.api.load import FINAL
from llmscaler.engines.base import Engine
from llmscaler.protocol.affinity import MAX_BODY_BYTES, Conversations
from llmscaler.protocol.moving.request import asking_for_ids, original_of
from llmscaler.protocol.moving.transcript import Transcript
from llmscaler.sidecar.balancer.calls import ask
from llmscaler.sidecar.balancer.exchange import MOST_ENGINES_FAILED, Exchange, Services
from llmscaler.sidecar.balancer.keys import KeyCheck
from llmscaler.sidecar.balancer.members import Members
from llmscaler.sidecar.balancer.metrics import BalancerMetrics
from llmscaler.sidecar.balancer.moves import Moves, TranscriptBudget
from llmscaler.sidecar.balancer.queue import BalancerQueue, Waiter
from llmscaler.sidecar.balancer.reply import Reply
from llmscaler.sidecar.http.downstream import Downstream
from llmscaler.sidecar.http.limits import PROXY_LIMITS
from llmscaler.sidecar.http.messages import HttpError, Request
from llmscaler.sidecar.proxy import metrics_page
from llmscaler.sidecar.proxy.base import BaseProxy, PathKind, wrong_key
from llmscaler.sidecar.proxy.bodies import Body
from llmscaler.sidecar.proxy.tracker import RequestTracker


@dataclass(frozen=True)
class Parts:
    members: Members
    queue: BalancerQueue
    moves: Moves
    transcripts: TranscriptBudget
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
        self._services = Services(
            parts.members, parts.queue, parts.moves, parts.metrics, tracker, self._pool, self._relay
        )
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
                upstream = await ask(self._pool, member, request, body, FINAL)
            except HttpError:
                continue
            try:
                if upstream.response.status < HTTPStatus.BAD_GATEWAY:
                    await self._relay.whole(upstream, body.client)
                    return
            finally:
                self._pool.give_back(upstream)
        if request.path == "/metrics" and (gauges := self._engine.pool_gauges):
            page = metrics_page.without_an_engine(gauges, self._tracker.load.queued)
            body.client.answer(HTTPStatus.OK, page, metrics_page.CONTENT_TYPE)
            return
        if models := self._parts.stand_in(request.path):
            await self._check_key(request)
        body.client.answer(HTTPStatus.OK, models)

    async def _pass(self, request: Request, body: Body, kind: PathKind) -> None:
        queue, is_inference = self._parts.queue, kind is PathKind.INFERENCE
        await body.keep(queue.bodies, queue.can_go_now)
        fields = _fields_of(body) if is_inference else None
        waiter = Waiter(time.monotonic(), body.length or 0, self._conversations.affinity_of(fields))
        transcript, reply = self._transcript_of(request, body, fields), None
        # As objects, it would take many times the memory for as long as the reply.
        del fields
        with self._tracker.timing.timing(body), ExitStack() as kept:
            if transcript:
                kept.enter_context(self._parts.transcripts.keeping(transcript))
                body.replace(asking_for_ids(b"".join(body.pieces)))
                reply = Reply(transcript, body.client, self._pool, self._relay)
            await Exchange(self._services, request, body, waiter, is_inference, reply).run()

    def _transcript_of(self, request: Request, body: Body, fields: Any) -> Transcript | None:
        parts, path = self._parts, request.path
        if not (parts.moves.is_on and self._engine.continuable_paths.fullmatch(path)):
            return None
        original = original_of(fields, is_chat="/chat/" in path)
        has_room = parts.transcripts.has_room_for(body.size)
        return Transcript(original) if original and has_room else None


def _fields_of(body: Body) -> Any:
    """What is wrong with it is for the engine to say."""
    if not (body.is_whole and body.size <= MAX_BODY_BYTES):
        return None
    try:
        return from_json(b"".join(body.pieces))
    except ValueError:
        return None
