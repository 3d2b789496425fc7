"""Bounds the connections of one port, and all the memory that they and their messages take.

Room is made by refusing the unfinished request that has been silent longest. Refusing the
newcomer instead would let whoever came first keep everyone else out.
"""

import resource
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Protocol

# A client's connection, the engine's, and their tasks: 21 KiB as measured with open streams.
CONNECTION_BYTES = 24 * 1024
# Refusing a client that buffers less, as an ordinary head does, frees little.
FEW_BYTES = 4 * 1024
# For so long such a client is spared while others buffer more: its request may be on its way.
SPARED_SECONDS = 1
# A client that has read none of its response for this long is the first to go when room is short.
UNREAD_SECONDS = 20
# For the control port, and for our own calls to the engine.
SPARE_DESCRIPTORS = 768


@dataclass(frozen=True)
class Limits:
    connections: int
    memory_bytes: int

    @property
    def lingering(self) -> int:
        """Further connections, which have had their last response and buffer nothing."""
        return max(self.connections // 8, 1)

    @property
    def accepted_at_once(self) -> int:
        """So few that a request is read before later arrivals can push it out."""
        return max(self.connections // 16, 1)

    @property
    def reserve_bytes(self) -> int:
        """Further memory, for responses alone: requests that fill the budget must not cut one."""
        return self.memory_bytes // 8


# With the process's own 55 MiB, these leave a quarter of the chart's 512 MiB to the kernel's socket
# buffers. A full queue takes 240 MiB: 2048 connections with a small body, and 64 MiB of large ones.
PROXY_LIMITS = Limits(connections=8192, memory_bytes=256 * 2**20)
CONTROL_LIMITS = Limits(connections=512, memory_bytes=24 * 2**20)


def within_descriptors(limits: Limits) -> Limits:
    """A request takes two, and with none left not even a probe is accepted."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = min(SPARE_DESCRIPTORS, descriptors // 2)
    fitting = (descriptors - spare) * limits.connections
    fitting //= 2 * limits.connections + limits.lingering
    return Limits(min(limits.connections, fitting), limits.memory_bytes)


class Client(Protocol):
    @property
    def is_stalled(self) -> bool: ...

    @property
    def backlog_bytes(self) -> int:
        """What waits to be passed on, in either direction."""

    def refuse(self, reason: str) -> None:
        """Drops what it buffers, and leaves the budget before it returns."""

    def close(self) -> None: ...


class Budget:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._used_bytes = 0
        self._buffered: dict[Client, int] = {}
        # Those that owe us a request or the rest of one, and since when each is silent.
        self._unfinished: OrderedDict[Client, float] = OrderedDict()
        # The part of them that buffers more than a few bytes, the longest silent first.
        self._heavy: OrderedDict[Client, None] = OrderedDict()
        # Since when each has had no room for more of its response.
        self._behind: OrderedDict[Client, float] = OrderedDict()
        self._lingering: OrderedDict[Client, None] = OrderedDict()

    def admit(self, client: Client) -> None:
        self._buffered[client] = 0
        self._used_bytes += CONNECTION_BYTES
        self.expect_request(client)
        if len(self._buffered) > self.limits.connections:
            (self._not_reading() or next(iter(self._unfinished))).refuse(
                "too many connections are open"
            )
        self.enforce(client)

    def expect_request(self, client: Client) -> None:
        if client in self._buffered:
            self._unfinished[client] = time.monotonic()

    def note_progress(self, client: Client) -> None:
        if self._unfinished.pop(client, None) is not None:
            self.expect_request(client)
        if client in self._heavy:
            self._heavy.move_to_end(client)

    def note_behind(self, client: Client, *, is_behind: bool) -> None:
        if is_behind and client in self._buffered:
            self._behind[client] = time.monotonic()
        else:
            self._behind.pop(client, None)

    def protect(self, client: Client) -> None:
        """Its request is whole, or its response has begun."""
        self._unfinished.pop(client, None)
        self._heavy.pop(client, None)

    def charge(self, client: Client, size: int) -> None:
        """`size` is all that it buffers now."""
        if client not in self._buffered:
            return
        self._used_bytes += size - self._buffered[client]
        self._buffered[client] = size
        if size > FEW_BYTES and client in self._unfinished:
            self._heavy[client] = None
        else:
            self._heavy.pop(client, None)

    def enforce(self, grown: Client) -> None:
        reason, limits = "its memory for requests is full", self.limits
        while self._used_bytes > limits.memory_bytes and (
            client := self._not_reading() or self._longest_silent()
        ):
            client.refuse(reason)
        is_reserve_spent = self._used_bytes > limits.memory_bytes + limits.reserve_bytes
        if is_reserve_spent and grown in self._buffered and grown.backlog_bytes > FEW_BYTES:
            grown.refuse(reason)

    def refuse_stalled(self, least_bytes: int) -> bool:
        """Whether any stalled upload held that much."""
        stalled = [c for c in self._heavy if self._buffered[c] >= least_bytes and c.is_stalled]
        for client in stalled:
            client.refuse("the queue is full, and this upload has stalled")
        return bool(stalled)

    def linger(self, client: Client) -> None:
        self.release(client)
        self._lingering[client] = None
        if len(self._lingering) > self.limits.lingering:
            self._lingering.popitem(last=False)[0].close()

    def release(self, client: Client) -> None:
        self.protect(client)
        self._behind.pop(client, None)
        self._lingering.pop(client, None)
        if client in self._buffered:
            self._used_bytes -= CONNECTION_BYTES + self._buffered.pop(client)

    def _longest_silent(self) -> Client | None:
        client = next(iter(self._unfinished), None)
        is_spared = client and time.monotonic() - self._unfinished[client] < SPARED_SECONDS
        return next(iter(self._heavy), client) if is_spared else client

    def _not_reading(self) -> Client | None:
        client = next(iter(self._behind), None)
        is_overdue = client and time.monotonic() - self._behind[client] >= UNREAD_SECONDS
        return client if is_overdue else None
