"""What is on time, and the two rules by which a balancer keeps requests so."""

import bisect
from collections.abc import Sequence
from operator import attrgetter
from typing import Protocol

from llmscaler.api.traffic import Costs, Target

# What the tokens after the first may take in all, beyond perTokenSeconds for each.
SLACK_SECONDS = 1.0
# A request that has waited this share of firstTokenSeconds will be late in any case.
PATIENCE = 0.75
# It then lets others pass, but for no longer than this.
MOST_PASSED_SECONDS = 30
# How far prefills may put the running requests behind, of their slack.
PACE_SECONDS = 0.5
LEAST_PREFILL_SHARE = 0.1

MOST_COMPARED = 32

ARRIVAL = attrgetter("arrived")


class Waiting(Protocol):
    @property
    def arrived(self) -> float: ...

    @property
    def size(self) -> int: ...


def is_on_time(target: Target, extra_wait: float, rest_seconds: float, tokens: int) -> bool:
    """`extra_wait` is that for the first token, beyond the prompt's prefill on an idle engine."""
    pace = target.per_token_seconds
    keeps_pace = pace is None or rest_seconds <= pace * tokens + SLACK_SECONDS
    return keeps_pace and extra_wait <= target.first_token_seconds


def idle_prefill_seconds(target: Target, size: int) -> float:
    costs = target.costs
    return costs.step_seconds + costs.byte_seconds * size if costs else 0


def slowest_step(per_token_seconds: float | None, costs: Costs) -> float | None:
    """On average over a reply. None if there is no limit, or none that an idle engine keeps."""
    if per_token_seconds is None:
        return None
    seconds = per_token_seconds + (SLACK_SECONDS - PACE_SECONDS) / max(costs.reply_tokens, 1)
    is_possible = costs.step_seconds + costs.token_seconds < seconds * (1 - LEAST_PREFILL_SHARE)
    return seconds if is_possible else None


def next_in_line(target: Target | None, order: Sequence[Waiting], now: float) -> tuple[int, bool]:
    """Its index among requests in the order of their arrival, and whether it keeps to the pace."""
    if target is None or now - order[0].arrived >= MOST_PASSED_SECONDS:
        return 0, False
    too_early = now - PATIENCE * target.first_token_seconds
    first = bisect.bisect(order, too_early, key=ARRIVAL)
    if not 0 < first < len(order):
        return 0, True
    # Some will be late, and the shortest prompts leave the most time for others not to be.
    return min(range(first, len(order))[:MOST_COMPARED], key=lambda each: order[each].size), True


class Pace:
    """A token bucket of the prefill that an engine can add without making its replies late."""

    def __init__(self, costs: Costs, step_seconds: float) -> None:
        self._costs, self._step_seconds = costs, step_seconds
        self._spare_seconds, self._at = PACE_SECONDS, 0.0

    @staticmethod
    def of(target: Target | None) -> "Pace | None":
        if not (target and target.costs and target.costs.byte_seconds > 0):
            return None
        step_seconds = slowest_step(target.per_token_seconds, target.costs)
        return Pace(target.costs, step_seconds) if step_seconds else None

    def spare_bytes(self, running: float, now: float) -> float:
        """Bytes and requests are those of one rank."""
        costs = self._costs
        decode = (costs.step_seconds + costs.token_seconds * running) / self._step_seconds
        gained = (now - self._at) * (max(1 - decode, LEAST_PREFILL_SHARE) if running else 1)
        self._spare_seconds, self._at = min(self._spare_seconds + gained, PACE_SECONDS), now
        return self._spare_seconds / costs.byte_seconds

    def spend(self, size: float, running: float, now: float) -> None:
        self.spare_bytes(running, now)
        self._spare_seconds -= size * self._costs.byte_seconds

    def refund(self, size: float, seconds: float) -> None:
        """A prefill that was over in `seconds` cost no more. Its prefix may have been cached."""
        self._spare_seconds += max(size * self._costs.byte_seconds - seconds, 0)
