"""Holds requests until an engine has room, and serves them in the order of their arrival."""

import asyncio
import bisect
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple

from llmscaler.api.load import LoadReport
from llmscaler.api.sidecar import Balancing
from llmscaler.api.traffic import Target
from llmscaler.protocol.admission import Ticket
from llmscaler.protocol.affinity import Affinity
from llmscaler.protocol.balancing import choose
from llmscaler.protocol.latency import ARRIVAL, next_in_line
from llmscaler.sidecar.balancer.members import Member, Members
from llmscaler.sidecar.http.messages import HttpError
from llmscaler.sidecar.load_feed import LoadFeed
from llmscaler.sidecar.proxy.bodies import KeptBytes, QueueLimitError

TICK_SECONDS = 0.05
# A place is left to a balancer whose request is older by the first, for as long as the second.
OLDER_BY_SECONDS, YIELD_SECONDS = 0.1, 0.05
# While requests wait for the engines that have their prefixes, later ones go past this many.
MOST_OVERTAKEN = 32


@dataclass(frozen=True, slots=True)
class Place:
    member: Member
    ticket: Ticket | None
    # The engine must take it, with or without room.
    is_final: bool
    release: Callable[[], None]


class Move(NamedTuple):
    """Where a request that an engine has begun may go on."""

    model_key: str
    # The engine that it still runs in. It then waits for as long as it likes.
    source: Member | None = None

    def admits(self, member: Member) -> bool:
        is_leaving = self.source and (member is self.source or member.departure)
        return member.model_key == self.model_key and not is_leaving


@dataclass(eq=False, slots=True)
class Waiter:
    arrived: float
    size: int
    affinity: Affinity | None
    # Those that it has failed on. They are tried again only if no other serves.
    tried: set[Member] = field(default_factory=set)
    # Later than its arrival, if an engine has had it since.
    waits_since: float = 0
    overtaken_since: float | None = None


class BalancerQueue:
    def __init__(self, members: Members, settings: Balancing, *, gives_up: bool) -> None:
        """Unless it `gives_up`, a request that has waited too long goes to a full engine."""
        self.settings = settings
        self.target: Target | None = None
        self.bodies = KeptBytes()
        self.feed = LoadFeed(self._report)
        self.can_set_aside: list[str] = []
        self._members = members
        self._gives_up = gives_up
        self._order: list[Waiter] = []
        # They go first, but hold nobody up while no engine is right for them.
        self._moves: dict[Move, dict[Waiter, None]] = {}
        self._claims: dict[Waiter, tuple[asyncio.Future[Place], Move | None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        members.on_change = self.dispatch

    def can_go_now(self) -> bool:
        return not self._order and any(map(self._is_free, self._members.serving))

    def claim(self, waiter: Waiter, move: Move | None = None) -> asyncio.Future[Place]:
        """The caller releases the place, or else calls `withdraw`."""
        future: asyncio.Future[Place] = asyncio.get_running_loop().create_future()
        self._claims[waiter] = future, move
        if move:
            self._moves.setdefault(move, {})[waiter] = None
        else:
            bisect.insort(self._order, waiter, key=ARRIVAL)
        self.dispatch()
        return future

    def withdraw(self, waiter: Waiter, future: asyncio.Future[Place]) -> None:
        if waiter in self._claims:
            self._remove(waiter).cancel()
            self.dispatch()
        elif not (future.cancelled() or future.exception()):
            future.result().release()

    async def take(
        self, waiter: Waiter, move: Move | None = None, *, is_new: bool = False
    ) -> Place:
        future = self.claim(waiter, move)
        try:
            is_over = len(self._order) > self.settings.max_queued_requests
            if is_new and is_over and not future.done():
                raise QueueLimitError("too many requests are waiting")
            return await future
        except BaseException:
            self.withdraw(waiter, future)
            raise

    def dispatch(self) -> None:
        if not self._claims:
            return
        now, serving, overtaken = time.monotonic(), self._members.serving, 0
        for move, waiters in list(self._moves.items()):
            fitting = [member for member in serving if move.admits(member)]
            while waiters and (member := self._choose(first := next(iter(waiters)), fitting, now)):
                self._grant(first, member, is_final=not self.settings.binds_late)
        while overtaken < min(len(self._order), MOST_OVERTAKEN):
            index, keeps_pace = next_in_line(self.target, self._order, now)
            if not any(self._is_free(each, keeps_pace=keeps_pace) for each in serving):
                break
            waiter = self._order[(index + overtaken) % len(self._order)]
            if member := self._choose(waiter, serving, now, keeps_pace=keeps_pace):
                self._grant(waiter, member, is_final=not self.settings.binds_late)
            else:
                overtaken += 1
        if self._claims and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
            self.feed.note_change()

    def _is_free(self, member: Member, *, keeps_pace: bool = False) -> bool:
        return member.takes(keeps_pace=keeps_pace) or not self.settings.binds_late

    def _choose(
        self, waiter: Waiter, serving: list[Member], now: float, *, keeps_pace: bool = False
    ) -> Member | None:
        yields = self._members.earliest_elsewhere < waiter.arrived - OLDER_BY_SECONDS
        free, full = list[Member](), list[Member]()
        for member in [each for each in serving if each not in waiter.tried] or serving:
            is_left = yields and member.has_room and now - member.has_room_since < YIELD_SECONDS
            is_free = self._is_free(member, keeps_pace=keeps_pace)
            (free if is_free and not is_left else full).append(member)
        if not free:
            return None
        if (chosen := choose(free, full, waiter.affinity)) in free:
            return chosen
        waiter.overtaken_since = waiter.overtaken_since or now
        patience = waiter.affinity.patience_seconds if waiter.affinity else 0
        return choose(free, [], None) if now - waiter.overtaken_since >= patience else None

    def _grant(self, waiter: Waiter, member: Member, *, is_final: bool) -> None:
        # Its client may have left in this very turn of the loop.
        if not (future := self._remove(waiter)).cancelled():
            held = ExitStack()
            held.callback(self.dispatch)
            ticket = held.enter_context(member.counting(waiter.size))
            future.set_result(Place(member, ticket, is_final, held.close))

    def _fail(self, waiter: Waiter, error: HttpError) -> None:
        if not (future := self._remove(waiter)).cancelled():
            future.set_exception(error)

    def _remove(self, waiter: Waiter) -> asyncio.Future[Place]:
        future, move = self._claims.pop(waiter)
        if move:
            del self._moves[move][waiter]
            if not self._moves[move]:
                del self._moves[move]
        else:
            if self._order[0] is waiter and self._timer:
                self.feed.note_change()
            self._order.remove(waiter)
        return future

    def _tick(self) -> None:
        self._timer = None
        seconds, serving = self.settings.queue_timeout_seconds, self._members.serving
        overdue = time.monotonic() - seconds
        for waiter in self._order[: bisect.bisect(self._order, overdue, key=ARRIVAL)]:
            if waiter.waits_since > overdue:
                continue
            if serving and not self._gives_up:
                self._grant(waiter, choose(serving, [], None), is_final=True)
            else:
                self._fail(waiter, QueueLimitError(f"waited {seconds} s"))
        keys = {member.model_key for member in self._members.listed}
        for move in [each for each in self._moves if each.source is None]:
            for waiter in list(self._moves[move]):
                if serving and move.model_key not in keys:
                    self._fail(waiter, HttpError(HTTPStatus.BAD_GATEWAY, "its model has gone"))
                elif waiter.waits_since <= overdue:
                    self._fail(waiter, QueueLimitError(f"waited {seconds} s"))
        self.dispatch()

    def _report(self) -> LoadReport:
        serving, order, now = self._members.serving, self._order, time.monotonic()
        firsts = [order[next_in_line(self.target, order, now)[0]]] if order else []
        firsts += [next(iter(w)) for m, w in self._moves.items() if any(map(m.admits, serving))]
        waited = max((now - each.arrived for each in firsts), default=None)
        return LoadReport(waited_seconds=waited, can_set_aside=self.can_set_aside or None)
