"""The proxy's lists, and how they change."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Pool:
    members: list[str]
    tainted: set[str] = field(default_factory=set)
    load: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def pick(self) -> Iterator[str]:
        """The least loaded, and the oldest of those. A tainted one is only the last choice."""
        member = min(self.members, key=lambda each: (each in self.tainted, self.load[each]))
        self.load[member] += 1
        try:
            yield member
        finally:
            self.load[member] -= 1

    def drop(self, members: set[str]) -> None:
        self.members = [each for each in self.members if each not in members]
        self.tainted -= members


@dataclass
class Newcomer:
    pool: Pool
    probes: int = 0


class Pools:
    def __init__(self, prefill: list[str], decode: list[str], max_probes: int) -> None:
        self.by_role = {"prefill": Pool(prefill), "decode": Pool(decode)}
        self.requests = 0
        self._max_probes = max_probes
        self._waiting: dict[str, Newcomer] = {}

    def add(self, pool: Pool, members: list[str]) -> list[str]:
        """Returns those that now wait. One that is listed is passed over, tainted or not."""
        new = [each for each in members if each not in pool.members and each not in self._waiting]
        self._waiting |= {each: Newcomer(pool) for each in new}
        return new

    def remove(self, pool: Pool, members: list[str]) -> bool:
        """Returns whether they were only tainted, which even an unknown address can be."""
        if self.requests and members:
            pool.tainted.update(members)
            return True
        pool.drop(set(members))
        for each in members:
            self._waiting.pop(each, None)
        return False

    async def tick(self, answers: Callable[[str], Awaitable[bool]]) -> None:
        for member, newcomer in list(self._waiting.items()):
            newcomer.probes += 1
            if await answers(member):
                self._waiting.pop(member, None)
                _admit(newcomer.pool, member)
            elif newcomer.probes >= self._max_probes:
                self._waiting.pop(member, None)
        if not self.requests:
            for pool in self.by_role.values():
                pool.drop(set(pool.tainted))


def _admit(pool: Pool, member: str) -> None:
    if member in pool.tainted:
        pool.tainted.remove(member)
        # The real one takes a tainted address for a listed one, and looks it up.
        raise KeyError(member)
    if member not in pool.members:
        pool.members.append(member)
