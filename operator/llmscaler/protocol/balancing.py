"""Which engine a request goes to. Work is counted in bytes of prompt, which needs no tokenizer."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from llmscaler.api.load import LoadReport
from llmscaler.protocol.affinity import Affinity

# What a running request adds to the next few steps: by being in the batch, and for each byte of
# its context.
REQUEST_WORK, CONTEXT_SHARE = 512, 0.05


@dataclass(eq=False)
class Candidate:
    """An engine's last report, and what has been sent to it since."""

    uid: str
    ranks: int = 1
    work: float = 0.0
    free_places: float = 0.0
    free_bytes: float = 0.0
    spare_bytes: float = math.inf
    queueing: bool = False
    # Breaks ties, so that idle engines take turns.
    chosen_at: float = -math.inf

    @property
    def backlog(self) -> float:
        return self.work / self.ranks

    @property
    def has_room(self) -> bool:
        return self.free_places > 0 and self.free_bytes > 0

    def takes(self, *, keeps_pace: bool) -> bool:
        return self.has_room and (self.spare_bytes > 0 or not keeps_pace)

    def update(self, report: LoadReport) -> None:
        decode = report.requests * REQUEST_WORK + report.context_bytes * CONTEXT_SHARE
        self.ranks, self.work = report.ranks, report.prefill_bytes + decode
        self.queueing = report.queueing
        self.free_places = math.inf if report.free_places is None else report.free_places
        self.free_bytes = math.inf if report.free_bytes is None else report.free_bytes
        self.spare_bytes = math.inf if report.spare_bytes is None else report.spare_bytes

    def count(self, size: int, times: int = 1) -> None:
        self.work += times * (size * (1 + CONTEXT_SHARE) + REQUEST_WORK)
        self.free_places -= times
        self.free_bytes -= times * size
        self.spare_bytes -= times * size


C = TypeVar("C", bound=Candidate)


def choose(free: Sequence[C], full: Sequence[C], affinity: Affinity | None) -> C:
    """One that is `full` only if it has the request's prefix, and is worth waiting for."""
    best = min(free, key=lambda each: (each.backlog, each.chosen_at))
    if affinity is None:
        return best
    home = home_of(affinity.key, [*free, *full])
    slack = affinity.slack_bytes if home.has_room and not home.queueing else 0
    return home if home.backlog - best.backlog < affinity.cached_bytes + slack else best


def home_of(key: bytes, candidates: Sequence[C]) -> C:
    """Weighted rendezvous hashing: balancers agree, and a new engine takes only its own share."""

    def score(candidate: C) -> float:
        digest = hashlib.blake2b(key + candidate.uid.encode(), digest_size=6).digest()
        return candidate.ranks / -math.log((int.from_bytes(digest) + 0.5) / 2**48)

    return max(candidates, key=score)
