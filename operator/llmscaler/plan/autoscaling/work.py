"""From the work that has arrived to a size. Work is counted in seconds of one rank."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# How much of its work a rank can have waiting, beyond firstTokenSeconds, with nothing late.
BUFFER_SECONDS = 1.0
# Behind a balancer only the excess is late, and then about as much again that it holds up.
LATE_PER_EXCESS = 2.0
# A backlog is worked off over at least this time, or two starts.
CATCH_UP_SECONDS = 120


class Tick(NamedTuple):
    seconds: float
    requests: float
    work: float


def smallest_size(
    ticks: Sequence[Tick],
    late_share: float,
    first_token_seconds: float,
    memory_seconds: float,
    *,
    has_balancer: bool,
) -> float:
    """On which no more than that share of these requests would have been late.

    The older a tick is, the less it counts: about a third after `memory_seconds`.
    """
    buffer, age, weighted = first_token_seconds + BUFFER_SECONDS, 0.0, []
    for tick in reversed(ticks):
        weighted.append((tick.seconds, tick.work, tick.requests * math.exp(-age / memory_seconds)))
        age += tick.seconds
    weighted.reverse()
    allowed = late_share * sum(weight for _, _, weight in weighted)

    def is_enough(size: float) -> bool:
        backlog = late = 0.0
        most = size * buffer
        for seconds, work, weight in weighted:
            backlog += work - size * seconds
            if backlog <= 0:
                backlog = 0
            elif backlog > most and work:
                if has_balancer:
                    late += weight * min(LATE_PER_EXCESS * (backlog - most) / work, 1)
                    backlog = most
                else:
                    late += weight
        return late <= allowed

    too_few, enough = 0.0, max((tick.work / tick.seconds for tick in ticks), default=0)
    while enough - too_few > max(enough / 100, 0.02):
        middle = (too_few + enough) / 2
        too_few, enough = (too_few, middle) if is_enough(middle) else (middle, enough)
    return enough


def to_catch_up(offered: float, backlog: float, serving: int, start_seconds: float) -> float:
    """What serves now goes on working while a pod starts, so only the rest is that pod's."""
    left = max(backlog + (offered - serving) * start_seconds, 0)
    # Pods that are on their way are in the size already, and will be back to `offered` by then.
    return offered + min(left / max(CATCH_UP_SECONDS, 2 * start_seconds), offered / 2)
