"""Decides when open requests leave their engines, and bounds what is kept to continue them."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, Protocol

from llmscaler.protocol.moving.transcript import Transcript
from llmscaler.sidecar.balancer.members import Member, Members
from llmscaler.sidecar.balancer.queue import BalancerQueue

LOOK_SECONDS, RECOUNT_SECONDS = 0.05, 1.0
# Enough for 2,560 replies of 9,000 tokens, prompts included.
BUDGET_BYTES = 96 * 2**20

Cause = Literal["drain", "deadline", "stall", "resize", "lost", "crash"]


class OpenRequest(Protocol):
    placed_at: float

    @property
    def can_be_set_aside(self) -> bool: ...

    def move(self, cause: Cause) -> None:
        """Once another engine has room. Until then it runs on."""

    def stay(self) -> None: ...

    def set_aside(self) -> None:
        """It leaves now, and waits."""


class Moves:
    def __init__(self, members: Members, queue: BalancerQueue) -> None:
        self._members = members
        self._queue = queue
        self._open: dict[Member, dict[OpenRequest, None]] = {}
        # Those whose requests have been asked to move.
        self._asked: set[Member] = set()

    @property
    def is_on(self) -> bool:
        return self._queue.settings.move_after_seconds is not None

    @contextmanager
    def watching(self, member: Member, request: OpenRequest) -> Iterator[None]:
        self._open.setdefault(member, {})[request] = None
        try:
            yield
        finally:
            del self._open[member][request]
            if not self._open[member]:
                del self._open[member]
                self._asked.discard(member)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            if self.is_on:
                self._look()

    def _look(self) -> None:
        for member, requests in self._open.items():
            if cause := self._cause(member):
                self._asked.add(member)
                for request in self._in_the_way(member):
                    request.move(cause)
            elif member in self._asked:
                self._asked.remove(member)
                for request in requests:
                    request.stay()
        ready = [member for member in self._members.listed if self._can_set_aside(member)]
        self._queue.can_set_aside = [member.uid for member in ready]
        # One request that stays keeps the whole pause, and the others would wait for nothing.
        for member in filter(self._members.peers_can_set_aside, ready):
            for request in self._in_the_way(member):
                request.set_aside()

    def _cause(self, member: Member) -> Cause | None:
        if member.is_silent:
            return "lost"
        if member.departure is None:
            return None
        waited = time.monotonic() - member.departs_since
        is_early = waited < (self._queue.settings.move_after_seconds or 0)
        return None if member.departure.cause == "drain" and is_early else member.departure.cause

    def _in_the_way(self, member: Member) -> list[OpenRequest]:
        """What a resizing engine has taken since is on the ranks that stay."""
        requests = list(self._open.get(member, ()))
        if member.departure and member.departure.cause == "resize" and not member.is_silent:
            return [each for each in requests if each.placed_at < member.departs_since]
        return requests

    def _can_set_aside(self, member: Member) -> bool:
        if not (member.departure and member.departure.may_set_aside):
            return False
        return all(each.can_be_set_aside for each in self._in_the_way(member))


class TranscriptBudget:
    """Counts now and then, so that a token costs nothing here."""

    def __init__(self) -> None:
        self._transcripts: set[Transcript] = set()
        self._used_bytes = 0

    def has_room_for(self, size: int) -> bool:
        return self._used_bytes + size <= BUDGET_BYTES

    @contextmanager
    def keeping(self, transcript: Transcript) -> Iterator[None]:
        self._transcripts.add(transcript)
        self._used_bytes += (size := transcript.memory_bytes)
        try:
            yield
        finally:
            self._transcripts.remove(transcript)
            self._used_bytes -= size

    async def run(self) -> None:
        while True:
            await asyncio.sleep(RECOUNT_SECONDS)
            self._used_bytes = 0
            for each in sorted(self._transcripts, key=lambda each: each.memory_bytes):
                if not (each.is_kept and self.has_room_for(each.memory_bytes)):
                    each.forget()
                self._used_bytes += each.memory_bytes
