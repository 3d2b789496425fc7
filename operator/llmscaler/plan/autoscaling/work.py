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
    size: float


class Work(NamedTuple):
    seconds: float
    amount: float


def priced(ticks: Sequence[Tick], per_request: float, per_byte: float) -> list[Work]:
    return [Work(seconds, count * per_request + size * per_byte) for seconds, count, size in ticks]


def at_todays_level(past: Sequence[Work], level_seconds: float, start_seconds: float) -> list[Work]:
    """The same swings, around the present mean instead of the one that was known a start earlier.

    So a lasting change counts at once, and a burst is remembered for long.
    """
    levels = _moving_mean(past, level_seconds)
    tick_seconds = sum(each.seconds for each in past) / len(past)
    lag, first = round(start_seconds / tick_seconds), int(level_seconds / tick_seconds / 2)
    level, moved = levels[-1], []
    for index, (seconds, amount) in enumerate(past):
        then = levels[min(max(index - lag, first), len(past) - 1)]
        # Less traffic swings less, as the square root.
        swing = (amount - then * seconds) * math.sqrt(level / then if then > level else 1)
        moved.append(Work(seconds, max(level * seconds + swing, 0)))
    return moved


def _moving_mean(past: Sequence[Work], memory_seconds: float) -> list[float]:
    """Per second. At first it is the plain mean."""
    means, mean, covered = [], 0.0, 0.0
    for seconds, amount in past:
        covered += seconds
        weight = max(seconds / covered, -math.expm1(-seconds / memory_seconds))
        mean += (amount / seconds - mean) * weight
        means.append(mean)
    return means


def smallest_size(
    past: Sequence[Work],
    late_share: float,
    first_token_seconds: float,
    memory_seconds: float,
    *,
    has_balancer: bool,
) -> float:
    """On which no more than that share of this work would have been late.

    The older it is, the less it counts: about a third after `memory_seconds`.
    """
    buffer, age, weighted = first_token_seconds + BUFFER_SECONDS, 0.0, []
    for seconds, work in reversed(past):
        weighted.append((seconds, work, work * math.exp(-age / memory_seconds)))
        age += seconds
    weighted.reverse()
    allowed = late_share * sum(weight for _, _, weight in weighted)

    def is_enough(size: float) -> bool:
        backlog = late = 0.0
        most = size * buffer
        for seconds, work, weight in weighted:
            backlog += work - size * seconds
            if backlog <= 0:
                backlog = 0.0
            elif backlog > most and work:
                if has_balancer:
                    late += weight * min(LATE_PER_EXCESS * (backlog - most) / work, 1)
                    backlog = most
                else:
                    late += weight
        return late <= allowed

    too_few, enough = 0.0, max(each.amount / each.seconds for each in past)
    while enough - too_few > max(enough / 100, 0.02):
        middle = (too_few + enough) / 2
        too_few, enough = (too_few, middle) if is_enough(middle) else (middle, enough)
    return enough


def to_catch_up(offered: float, backlog: float, serving: int, start_seconds: float) -> float:
    """What serves now goes on working while a pod starts, so only the rest is that pod's."""
    left = max(backlog + (offered - serving) * start_seconds, 0)
    return offered + min(left / max(CATCH_UP_SECONDS, 2 * start_seconds), offered / 2)
