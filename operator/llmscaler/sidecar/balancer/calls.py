"""Sends a request to one engine, and tells from the start of its response what to do next."""

import json
import re
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Literal

from pydantic_core import to_json

from llmscaler.api.base import Json
from llmscaler.api.load import DECODE, DECODE_PATH, FINAL
from llmscaler.engines.base import UNREADABLE
from llmscaler.protocol.moving import events
from llmscaler.protocol.moving.seam import MismatchError
from llmscaler.sidecar.balancer.members import Member
from llmscaler.sidecar.balancer.queue import Place
from llmscaler.sidecar.http.downstream import Downstream
from llmscaler.sidecar.http.messages import HttpError, Request
from llmscaler.sidecar.proxy.bodies import Body
from llmscaler.sidecar.proxy.marks import Mark, is_refusal
from llmscaler.sidecar.proxy.upstream import Pool, UnreachableError, Upstream

# A response that is no longer is read whole, so that a break inside it costs nothing.
WHOLE_BYTES = 256 * 1024

# Only with "failed" has an engine had the request.
Fault = Literal["refused", "unreachable", "key", "busy", "failed"]

_ERROR_EVENT = re.compile(rb'data: ?(\{"error".*)')
_ABORTED = re.compile(rb'"finish_reason": ?"abort"')


class RetryError(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


async def ask(pool: Pool, member: Member, request: Request, body: Body, flag: str) -> Upstream:
    """Returns with the first of the body: engines send a 200 before they begin."""
    headers, upstream = Mark(member.uid, flag).headers, None
    try:
        async with member.unless_lost():
            upstream = await pool.ask(member.origin, request, headers, body)
            response = upstream.response
            if response.status >= HTTPStatus.OK and body.client.takes_body(response.status):
                is_short = response.length is not None and response.length <= WHOLE_BYTES
                await upstream.peek(WHOLE_BYTES + 1 if is_short else 1)
                if response.is_event_stream:
                    await upstream.peek_to(b"\n", events.MAX_EVENT_BYTES)
    except BaseException as error:
        if upstream:
            upstream.close()
        if isinstance(error, TimeoutError):
            raise HttpError(HTTPStatus.BAD_GATEWAY, "the engine's pod has gone") from None
        raise
    return upstream


async def ask_at(pool: Pool, place: Place, request: Request, body: Body, flag: str) -> Upstream:
    """Raises a RetryError if the engine never had it."""
    member = place.member
    try:
        upstream = await ask(pool, member, request, body, flag)
    except UnreachableError:
        member.serves = False
        raise RetryError("unreachable") from None
    if body.is_whole and is_refusal(upstream.response):
        pool.give_back(upstream)
        member.note_refusal()
        member.serves &= not flag
        raise RetryError("refused")
    return upstream


def fault_of(upstream: Upstream, *, has_another: bool) -> Fault | None:
    status = _status_of_first_event(upstream.peeked) or upstream.response.status
    # While a key is being changed, engines disagree.
    if status == HTTPStatus.UNAUTHORIZED and has_another:
        return "key"
    if status == HTTPStatus.TOO_MANY_REQUESTS and has_another:
        return "busy"
    # The same engine would answer the same, unless it was away.
    is_away = status in (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)
    is_error = status == HTTPStatus.INTERNAL_SERVER_ERROR
    is_aborted = _ABORTED.search(upstream.peeked)
    return "failed" if is_away or is_aborted or (is_error and has_another) else None


def _status_of_first_event(piece: bytes) -> int | None:
    if not (event := _ERROR_EVENT.match(piece)):
        return None
    try:
        return int(json.loads(event[1])["error"]["code"])
    except UNREADABLE:
        return HTTPStatus.INTERNAL_SERVER_ERROR


@dataclass
class Calls:
    """Requests of our own to one engine, with a client's headers. Each gets a 200, or raises."""

    pool: Pool
    place: Place
    client: Downstream
    request: Request
    # The place is for the whole reply, so only its first request may be refused.
    _is_admitted: bool = False

    async def generate(self, fields: Json) -> Upstream:
        flag = FINAL if self._is_admitted or self.place.is_final else ""
        upstream = await self._post(self.request, fields, flag, when_away="failed")
        self._is_admitted = True
        return upstream

    async def decode(self, tokens: list[int]) -> bytes:
        request = replace(self.request, path=DECODE_PATH, target=DECODE_PATH.encode())
        upstream = await self._post(request, {"tokens": tokens}, DECODE, when_away="unreachable")
        try:
            return await upstream.peek(events.MAX_EVENT_BYTES)
        finally:
            self.pool.give_back(upstream)

    async def _post(self, request: Request, fields: Json, flag: str, when_away: Fault) -> Upstream:
        body = Body.of(self.client, request, to_json(fields))
        try:
            upstream = await ask_at(self.pool, self.place, request, body, flag)
        except HttpError:
            raise RetryError(when_away) from None
        status, fault = upstream.response.status, fault_of(upstream, has_another=True)
        if status == HTTPStatus.OK and not fault:
            return upstream
        self.pool.give_back(upstream)
        if fault:
            raise RetryError(when_away if fault == "failed" else fault)
        raise MismatchError(f"the engine answered {status}")
