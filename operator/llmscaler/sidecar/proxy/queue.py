"""Decides where each request goes, and queues it while there is nowhere.

The queue is bounded in count, bytes and time.
"""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from llmscaler.engines.base import RankRouting

# Marks a request that a paused engine has passed on, so that it is not passed back.
FAILOVER_HEADER = "X-Llmscaler-Detour"
# The rank of a request that came during a scale-down with pinning, on a path that cannot be pinned.
UNPINNED = -1


class QueueLimitError(Exception):
    """A request cannot be held any longer, or at all."""


@dataclass(frozen=True)
class Route:
    origin: str
    # They replace the client's own.
    headers: Mapping[str, str] = field(default_factory=dict)
    rank: int | None = None
    # To another engine of the deployment.
    is_failover: bool = False


@dataclass(frozen=True)
class RankPinning:
    """Keeps new requests to the lowest ranks."""

    rank_routing: RankRouting
    ranks: int
    # Requests that cannot be pinned are kept back too.
    strict: bool = False


class RequestQueue:
    def __init__(
        self,
        origins: Sequence[str],
        max_seconds: float,
        max_requests: int = 2048,
        max_bytes: int = 64 * 2**20,
    ) -> None:
        self.max_seconds = max_seconds
        # Set while the upstream is likely to turn requests away, so that bodies must be kept.
        self.resizing = False
        self._max_requests = max_requests
        self._free_bytes = max_bytes
        self._waiting = 0
        self._turn = self._pinned = self._failovers = 0
        self._peers: Sequence[str] = ()
        self._pinning: RankPinning | None = None
        self._changed = asyncio.Event()
        self.route_to(origins)

    @property
    def is_open(self) -> bool:
        return self._open

    @property
    def has_peers(self) -> bool:
        return bool(self._peers)

    def route_to(self, origins: Sequence[str]) -> None:
        self._origins, self._open = origins, bool(origins)
        self._wake()

    def fail_over_to(self, peers: Sequence[str]) -> None:
        """Where requests go, rather than wait, while the queue is closed."""
        self._peers = peers
        self._wake()

    def pin(self, pinning: RankPinning | None) -> None:
        self._pinning = pinning
        self._wake()

    def open(self) -> None:
        self._open = True
        self._wake()

    def close(self) -> None:
        self._open = False

    def route(self, path: str, *, may_fail_over: bool) -> Route | None:
        """Where a request can go right now."""
        pinning = self._pinning
        if self._open and (origin := self.any_origin()):
            if pinning is None:
                return Route(origin)
            if pinning.rank_routing.paths.fullmatch(path):
                self._pinned += 1
                rank = self._pinned % pinning.ranks
                return Route(origin, {pinning.rank_routing.header: str(rank)}, rank)
            if not pinning.strict:
                return Route(origin, rank=UNPINNED)
        if not (may_fail_over and self._peers):
            return None
        self._failovers += 1
        peer = self._peers[self._failovers % len(self._peers)]
        return Route(peer, {FAILOVER_HEADER: "1"}, is_failover=True)

    async def next_route(self, path: str, deadline: float, *, may_fail_over: bool) -> Route:
        """`deadline` is on the event loop's clock."""
        if route := self.route(path, may_fail_over=may_fail_over):
            return route
        if self._waiting >= self._max_requests:
            raise QueueLimitError("too many requests are waiting")
        self._waiting += 1
        try:
            async with asyncio.timeout_at(deadline):
                while not (route := self.route(path, may_fail_over=may_fail_over)):
                    await self._changed.wait()
                return route
        except TimeoutError:
            raise QueueLimitError(f"waited {self.max_seconds:g} s") from None
        finally:
            self._waiting -= 1

    def any_origin(self) -> str | None:
        self._turn += 1
        return self._origins[self._turn % len(self._origins)] if self._origins else None

    def all_origins(self) -> list[str]:
        """Beginning with the one whose turn it is."""
        first = self.any_origin()
        return sorted(self._origins, key=lambda origin: origin != first)

    def has_room_for(self, size: int) -> bool:
        return size <= self._free_bytes

    @contextmanager
    def keeping(self, size: int) -> Iterator[None]:
        """Count bytes of a request's body that stay in memory."""
        if not self.has_room_for(size):
            raise QueueLimitError("too many bytes are waiting")
        self._free_bytes -= size
        try:
            yield
        finally:
            self._free_bytes += size

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
