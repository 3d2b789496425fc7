"""Decides where each request goes, and queues it while there is nowhere.

The queue is bounded in count, bytes and time.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from llmscaler.engines.base import RankRouting
from llmscaler.sidecar.proxy.bodies import KeptBytes, QueueLimitError

# Marks a request that a paused engine has passed on, so that it is not passed back.
FAILOVER_HEADER = "X-Llmscaler-Detour"
FAILOVER_KEY = FAILOVER_HEADER.lower().encode()
# The rank of a request that came during a scale-down with pinning, on a path that cannot be pinned.
UNPINNED = -1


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
    def __init__(self, origin: str, max_seconds: float, max_requests: int = 2048) -> None:
        self.origin = origin
        self.max_seconds = max_seconds
        self.bodies = KeptBytes()
        # Set while the upstream is likely to turn requests away, so that bodies must be kept.
        self.resizing = False
        # Where each rank has a server of its own. It is told the pinning's number of ranks.
        self.pick_rank: Callable[[int | None], Route] | None = None
        self._open = True
        self._max_requests = max_requests
        self._waiting = 0
        self._pinned = self._failovers = 0
        self._peers: Sequence[str] = ()
        self._pinning: RankPinning | None = None
        self._changed = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return self._open

    @property
    def takes_all(self) -> bool:
        return self._open and not (self._pinning and self._pinning.strict)

    @property
    def has_peers(self) -> bool:
        return bool(self._peers)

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
        origin, pinning = self.origin, self._pinning
        if self._open:
            if self.pick_rank:
                return self.pick_rank(pinning.ranks if pinning else None)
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

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
