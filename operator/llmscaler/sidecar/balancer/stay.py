"""A request's time in one engine, which ends early if it is asked to move and has a place to go."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Protocol

from llmscaler.sidecar.balancer.metrics import BalancerMetrics
from llmscaler.sidecar.balancer.moves import Cause
from llmscaler.sidecar.balancer.queue import BalancerQueue, Move, Place, Waiter


class Traveller(Protocol):
    waiter: Waiter

    @property
    def can_move(self) -> bool: ...

    @property
    def can_wait(self) -> bool:
        """With no engine to go back to, if its continuation should fail."""

    @property
    def can_wait_from_here(self) -> bool: ...


@dataclass(eq=False)
class Stay:
    place: Place
    request: Traveller
    queue: BalancerQueue
    metrics: BalancerMetrics
    placed_at: float = field(default_factory=time.monotonic)
    # Why it was last asked to move.
    cause: Cause | None = None
    is_set_aside: bool = False
    # After a move that failed.
    rests_until: float = 0
    # What is given up when it ends.
    held: ExitStack = field(default_factory=ExitStack)
    _claim: asyncio.Future[Place] | None = None
    _scope: asyncio.Timeout | None = None
    _has_stayed: bool = False

    @property
    def can_be_set_aside(self) -> bool:
        return self.request.can_wait

    def move(self, cause: Cause) -> None:
        self.cause = cause
        if not self.request.can_move:
            self.stay()
            if not self._has_stayed:
                self._has_stayed = True
                self.metrics.note_move(cause, "stayed")
        elif self._scope and not self._claim and time.monotonic() >= self.rests_until:
            member = self.place.member
            self._claim = self.queue.claim(self.request.waiter, Move(member.model_key, member))
            self._claim.add_done_callback(self._on_place)

    def stay(self) -> None:
        if claim := self._claim:
            self._claim = None
            self.queue.withdraw(self.request.waiter, claim)

    def set_aside(self) -> None:
        if self._scope and self.request.can_wait_from_here:
            self.is_set_aside = True
            self.interrupt()

    def next_place(self) -> Place | None:
        """The caller releases it."""
        if (claim := self._claim) and claim.done():
            self._claim = None
            return claim.result()
        self.stay()
        return None

    def interrupt(self) -> None:
        if self._scope and not self._scope.expired():
            self._scope.reschedule(0)

    @asynccontextmanager
    async def until_interrupted(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as self._scope:
                if self._claim and self._claim.done():
                    self.interrupt()
                yield
        except TimeoutError:
            pass
        finally:
            self._scope = None

    def end(self) -> None:
        self.stay()
        self.held.close()
        self.place.release()

    def _on_place(self, claim: asyncio.Future[Place]) -> None:
        if claim is self._claim:
            self.interrupt()
