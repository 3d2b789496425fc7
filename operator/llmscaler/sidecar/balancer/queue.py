"""Holds requests until an engine has room, and serves them in the order of their arrival."""

import asyncio
import bisect
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field

from llmscaler.api.load import LoadReport
from llmscaler.api.sidecar import Balancing
from llmscaler.protocol.admission import Ticket
from llmscaler.protocol.affinity import Affinity
from llmscaler.protocol.balancing import choose
from llmscaler.sidecar.balancer.members import Member, Members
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
        self.bodies = KeptBytes()
        self.feed = LoadFeed(self._report)
        self._members = members
        self._gives_up = gives_up
        self._order: list[Waiter] = []
        self._claims: dict[Waiter, tuple[asyncio.Future[Place], ExitStack]] = {}
        self._timer: asyncio.TimerHandle | None = None
        members.on_change = self.dispatch

    def can_go_now(self) -> bool:
        return not self._order and any(map(self._is_free, self._members.serving))

    @asynccontextmanager
    async def place(self, waiter: Waiter, *, is_new: bool) -> AsyncIterator[Place]:
        future: asyncio.Future[Place] = asyncio.get_running_loop().create_future()
        try:
            with ExitStack() as held:
                self._claims[waiter] = future, held
                bisect.insort(self._order, waiter, key=lambda each: each.arrived)
                self.dispatch()
                is_over = len(self._order) > self.settings.max_queued_requests
                if is_new and is_over and not future.done():
                    raise QueueLimitError("too many requests are waiting")
                yield await future
        finally:
            if waiter in self._claims:
                self._remove(waiter)
            self.dispatch()

    def dispatch(self) -> None:
        if not self._order:
            return
        now, serving, overtaken = time.monotonic(), self._members.serving, 0
        while overtaken < min(len(self._order), MOST_OVERTAKEN) and any(
            map(self._is_free, serving)
        ):
            waiter = self._order[overtaken]
            if member := self._choose(waiter, serving, now):
                self._grant(waiter, member, is_final=not self.settings.binds_late)
            else:
                overtaken += 1
        if self._order and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
            self.feed.note_change()

    def _is_free(self, member: Member) -> bool:
        return member.has_room or not self.settings.binds_late

    def _choose(self, waiter: Waiter, serving: list[Member], now: float) -> Member | None:
        yields = self._members.earliest_elsewhere < waiter.arrived - OLDER_BY_SECONDS
        free, full = list[Member](), list[Member]()
        for member in [each for each in serving if each not in waiter.tried] or serving:
            is_left = yields and member.has_room and now - member.has_room_since < YIELD_SECONDS
            (free if self._is_free(member) and not is_left else full).append(member)
        if not free:
            return None
        if (chosen := choose(free, full, waiter.affinity)) in free:
            return chosen
        waiter.overtaken_since = waiter.overtaken_since or now
        patience = waiter.affinity.patience_seconds if waiter.affinity else 0
        return choose(free, [], None) if now - waiter.overtaken_since >= patience else None

    def _grant(self, waiter: Waiter, member: Member, *, is_final: bool) -> None:
        future, held = self._remove(waiter)
        # Its client may have left in this very turn of the loop.
        if not future.cancelled():
            ticket = held.enter_context(member.counting(waiter.size))
            future.set_result(Place(member, ticket, is_final))

    def _remove(self, waiter: Waiter) -> tuple[asyncio.Future[Place], ExitStack]:
        if self._order[0] is waiter and self._timer:
            self.feed.note_change()
        self._order.remove(waiter)
        return self._claims.pop(waiter)

    def _tick(self) -> None:
        self._timer = None
        seconds, serving = self.settings.queue_timeout_seconds, self._members.serving
        overdue = time.monotonic() - seconds
        for waiter in self._order[: bisect.bisect(self._order, overdue, key=lambda w: w.arrived)]:
            if waiter.waits_since > overdue:
                continue
            if serving and not self._gives_up:
                self._grant(waiter, choose(serving, [], None), is_final=True)
            elif not (future := self._remove(waiter)[0]).cancelled():
                future.set_exception(QueueLimitError(f"waited {seconds} s"))
        self.dispatch()

    def _report(self) -> LoadReport:
        waited = time.monotonic() - self._order[0].arrived if self._order else None
        return LoadReport(waited_seconds=waited)
