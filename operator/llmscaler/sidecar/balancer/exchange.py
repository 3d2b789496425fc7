"""One request, from the queue to its last byte, through as many engines as that takes."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from http import HTTPStatus

from llmscaler.api.load import FINAL
from llmscaler.protocol.moving import events
from llmscaler.protocol.moving.seam import MismatchError
from llmscaler.sidecar.balancer.calls import Calls, Fault, RetryError, ask_at, fault_of
from llmscaler.sidecar.balancer.members import Member, Members
from llmscaler.sidecar.balancer.metrics import BalancerMetrics
from llmscaler.sidecar.balancer.moves import Cause, Moves
from llmscaler.sidecar.balancer.queue import BalancerQueue, Move, Place, Waiter
from llmscaler.sidecar.balancer.reply import Reply
from llmscaler.sidecar.balancer.stay import Stay
from llmscaler.sidecar.http.messages import HttpError, Request
from llmscaler.sidecar.proxy.bodies import Body
from llmscaler.sidecar.proxy.relay import Relay
from llmscaler.sidecar.proxy.tracker import RequestTracker
from llmscaler.sidecar.proxy.upstream import Pool, Upstream

log = logging.getLogger(__name__)

# The request itself may be what kills them.
MOST_ENGINES_FAILED = 3
# Before the same engine is tried again: time for its sidecar to notice that it has gone.
SAME_ENGINE_SECONDS = 1.0
# How often a reply may try an engine that has failed, but is not yet known to be down.
MOST_TRIES_OF_ONE = 20
# After this many moves, or continuations that failed their checks, it ends where it is.
MOST_MOVES, MOST_MISMATCHES = 8, 3


@dataclass(frozen=True)
class Services:
    members: Members
    queue: BalancerQueue
    moves: Moves
    metrics: BalancerMetrics
    tracker: RequestTracker
    pool: Pool
    relay: Relay


@dataclass(eq=False)
class Exchange:
    services: Services
    request: Request
    body: Body
    waiter: Waiter
    # Nothing says that a user's own route can be called twice.
    is_repeatable: bool
    # None if it cannot be continued.
    reply: Reply | None
    _stay: Stay | None = None
    # Why it has left an engine, until another has it.
    _cause: Cause | None = None
    _moves: int = 0
    _mismatches: int = 0
    # By engine, and by how often that had come back.
    _failures: Counter[tuple[Member, int]] = field(default_factory=Counter)

    @property
    def can_move(self) -> bool:
        if self._moves >= MOST_MOVES or self._mismatches >= MOST_MISMATCHES:
            return False
        if self.body.client.status is None:
            return self.is_repeatable and self.body.is_whole
        return self.reply is not None and self.reply.transcript.can_continue

    @property
    def can_wait(self) -> bool:
        is_sure = self.reply is None or self.reply.is_ever_sure
        return self.can_move and is_sure and not self._mismatches

    @property
    def can_wait_from_here(self) -> bool:
        return self.reply is None or self.reply.is_sure

    async def run(self) -> None:
        is_event_stream = False
        try:
            upstream = await self._first_response()
            is_event_stream = upstream.response.is_event_stream and upstream.response.length is None
            if self.reply and is_event_stream and events.may_have_ids(upstream.peeked):
                await self._stream(self.reply, upstream)
            else:
                await self._pass_on(upstream)
        except HttpError as error:
            self._note_move("failed")
            if is_event_stream:
                # A broken connection alone would not say why.
                self.body.client.send(events.END + b"data: " + error.body + events.END)
            raise
        finally:
            self._leave()

    async def _first_response(self) -> Upstream:
        services, waiter = self.services, self.waiter
        place = await services.queue.take(waiter, is_new=True)
        services.metrics.note_wait(time.monotonic() - waiter.arrived)
        while True:
            stay, next_place = self._enter(place), None
            self.body.placed_at = stay.placed_at
            try:
                async with stay.until_interrupted():
                    upstream = await self._attempt(place)
                    self._note_output("resent")
                    return upstream
                self._moves, self._cause = self._moves + 1, stay.cause
                waiter.waits_since, next_place = time.monotonic(), stay.next_place()
                self._leave()
            except RetryError as error:
                self._leave()
                await self._note_retry(place.member, error.fault)
            place = next_place or await services.queue.take(waiter)

    async def _attempt(self, place: Place) -> Upstream:
        body, pool = self.body, self.services.pool
        is_last = self._failures.total() >= MOST_ENGINES_FAILED - 1
        may_fail = self.is_repeatable and body.is_whole and not is_last
        flag = FINAL if place.is_final or not body.is_whole else ""
        try:
            upstream = await ask_at(pool, place, self.request, body, flag)
        except HttpError:
            if may_fail:
                raise RetryError("failed") from None
            raise
        fault = fault_of(upstream, has_another=self._has_another(place.member))
        if body.is_whole and fault and (fault != "failed" or may_fail):
            pool.give_back(upstream)
            raise RetryError(fault)
        return upstream

    async def _pass_on(self, upstream: Upstream) -> None:
        if self.reply:
            self.reply.transcript.forget()
        self.reply = None
        self.body.forget()
        try:
            await self.services.relay.whole(upstream, self.body.client)
        except HttpError:
            self._cause = "crash"
            raise
        finally:
            self.services.pool.give_back(upstream)

    async def _stream(self, reply: Reply, upstream: Upstream) -> None:
        self.body.forget()
        try:
            reply.begin(upstream)
            while stay := self._stay:
                async with stay.until_interrupted():
                    await reply.relay(on_break=stay.interrupt)
                if reply.is_whole:
                    break
                if reply.is_broken or (stay.is_set_aside and reply.is_sure):
                    await self._recover(reply, stay)
                elif place := stay.next_place():
                    await self._move(reply, stay, place)
                stay.is_set_aside = False
        finally:
            reply.close()
        if reply.has_failed:
            self.services.metrics.note_move("crash", "failed")
        self._leave()
        await reply.finish()

    async def _move(self, reply: Reply, stay: Stay, place: Place) -> None:
        """The old engine keeps the reply until the new one has proved itself."""
        with ExitStack() as unused:
            unused.callback(place.release)
            if not self.can_move:
                return
            try:
                await self._continue(reply, place)
            except (RetryError, MismatchError) as error:
                if not (isinstance(error, RetryError) and error.fault == "refused"):
                    self._mismatches += 1
                    stay.rests_until = time.monotonic() + SAME_ENGINE_SECONDS
                return
            unused.pop_all()
        self._moves, self._cause = self._moves + 1, stay.cause
        self._leave()
        self._enter(place)
        self._note_output("continued")

    async def _recover(self, reply: Reply, stay: Stay) -> None:
        member, place = stay.place.member, stay.next_place()
        has_crashed, self.waiter.waits_since = reply.is_broken, time.monotonic()
        reply.close()
        self._leave()
        if has_crashed:
            self._cause = "lost" if member.is_silent else "crash"
            self._failures[member, member.recoveries] += 1
            self.waiter.tried.add(member)
        else:
            self._moves, self._cause = self._moves + 1, stay.cause
        mismatches = 0
        while True:
            if problem := self._why_it_cannot_go_on(reply):
                if place:
                    place.release()
                raise HttpError(HTTPStatus.BAD_GATEWAY, f"the engine was lost, and {problem}")
            place = place or await self.services.queue.take(self.waiter, Move(member.model_key))
            self._enter(place)
            try:
                await self._continue(reply, place)
            except RetryError as error:
                self._leave()
                await self._note_retry(place.member, error.fault)
            except MismatchError as error:
                self._leave()
                self.waiter.tried.add(place.member)
                if (mismatches := mismatches + 1) >= MOST_MISMATCHES:
                    message = f"the engine was lost, and the reply cannot be continued: {error}"
                    raise HttpError(HTTPStatus.BAD_GATEWAY, message) from None
            else:
                self._note_output("continued")
                return
            place = None

    def _why_it_cannot_go_on(self, reply: Reply) -> str | None:
        failures = self._failures
        if len(failures) >= MOST_ENGINES_FAILED or failures.total() >= MOST_TRIES_OF_ONE:
            return "this request has failed too often"
        if (
            time.monotonic() - self.waiter.waits_since
            > self.services.queue.settings.queue_timeout_seconds
        ):
            return "no other could take the reply in time"
        return None if reply.transcript.can_continue else "this reply cannot be continued"

    async def _continue(self, reply: Reply, place: Place) -> None:
        try:
            await reply.continue_at(
                Calls(self.services.pool, place, self.body.client, self.request)
            )
        except MismatchError as error:
            log.warning("a reply cannot be continued at %s: %s", place.member.ip, error)
            raise

    def _enter(self, place: Place) -> Stay:
        services = self.services
        stay = self._stay = Stay(place, self, services.queue, services.metrics)
        stay.held.enter_context(services.tracker.forwarding(self.body, None))
        stay.held.enter_context(services.moves.watching(place.member, stay))
        return stay

    def _leave(self) -> None:
        if stay := self._stay:
            self._stay = None
            stay.end()

    def _note_output(self, outcome: str) -> None:
        assert self._stay
        self._stay.place.member.note_output(self._stay.place.ticket)
        self.services.queue.dispatch()
        self._note_move(outcome)

    def _note_move(self, outcome: str) -> None:
        if self._cause:
            self.services.metrics.note_move(self._cause, outcome)
        self._cause = None

    async def _note_retry(self, member: Member, fault: Fault) -> None:
        self.services.metrics.note_retry(fault)
        if fault == "refused":
            return
        self.waiter.tried.add(member)
        if fault == "failed":
            self._failures[member, member.recoveries] += 1
            self.waiter.waits_since = time.monotonic()
        if (fault == "failed" or self.body.client.status) and not self._has_another(member):
            await asyncio.sleep(SAME_ENGINE_SECONDS)

    def _has_another(self, member: Member) -> bool:
        others = (each for each in self.services.members.serving if each is not member)
        return any(each not in self.waiter.tried for each in others)
