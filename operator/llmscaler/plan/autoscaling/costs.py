"""Learns an engine's costs: a step takes a fixed time, and more for each token in it."""

import math
from collections.abc import Sequence
from itertools import combinations

from llmscaler.api.traffic import Costs, Effort
from llmscaler.protocol.latency import slowest_step

# Samples that are this old count about a third.
MEMORY_SECONDS = 600
# Before there are costs at all, and before those from the status or another revision give way.
FIRST_SAMPLES, REPLACING_SAMPLES = 5, 30
# With one request at a time, a token and a step are the same. This gives their cost to the step.
RIDGE = (0, 1e-4, 1e-3)
# A queue counts as a full batch if nearly as many ran as ever have.
FULL_SHARE = 0.8


class CostLearner:
    def __init__(self, earlier: Costs | None, *, is_same_engine: bool) -> None:
        self.costs = earlier
        self._needs_samples = REPLACING_SAMPLES if earlier else FIRST_SAMPLES
        # Samples, requests, tokens, the two sums of the KV cache, and the products.
        self._sums = [0.0] * 17
        self._most_running = self._full_at = 0.0
        if earlier and is_same_engine:
            self._most_running = earlier.batch / (1 if earlier.is_batch_known else 2)
            self._full_at = earlier.batch if earlier.is_batch_known else 0

    def learn(self, efforts: Sequence[tuple[Effort, Effort]]) -> None:
        """Each pair is an engine's totals before and now."""
        for before, now in efforts:
            if now.samples <= before.samples:
                continue
            self._needs_samples -= int(now.samples - before.samples)
            changes = zip(self._sums, _flat(now), _flat(before), strict=True)
            self._sums = [each + max(new - old, 0) for each, new, old in changes]
            self._most_running = max(self._most_running, now.most_running)
            self._full_at = max(self._full_at, now.full_at)
        if self._needs_samples <= 0 and self._sums[0] >= FIRST_SAMPLES and self._sums[1] >= 1:
            self.costs = self._fit() or self.costs

    def age(self, seconds: float) -> None:
        kept = math.exp(-seconds / MEMORY_SECONDS)
        self._sums = [each * kept for each in self._sums]

    def _fit(self) -> Costs | None:
        _, requests, tokens, kv_cache, kv_requests, *products = self._sums
        step, byte, token = _least_squares([products[row : row + 4] for row in (0, 4, 8)])
        if not 0 < step + byte + token < math.inf:
            return None
        most = max(self._most_running, 1)
        is_known = self._full_at >= FULL_SHARE * most
        fills_the_cache = kv_requests / kv_cache if kv_cache >= 1 else math.inf
        return Costs(
            step_seconds=step,
            byte_seconds=byte,
            token_seconds=token,
            reply_tokens=tokens / requests,
            batch=max(min(most if is_known else 2 * most, fills_the_cache), 1),
            is_batch_known=is_known,
        )


def prices(costs: Costs, per_token_seconds: float | None, size: float) -> tuple[float, float]:
    """The seconds of a rank that a request takes up, and each of its bytes. `size` is the mean.

    A rank is used up when its batch is full, or sooner, when its steps get too slow.
    """
    decode = costs.reply_tokens * costs.token_seconds
    when_full = decode + costs.reply_tokens * costs.step_seconds / costs.batch, costs.byte_seconds
    if (slowest := slowest_step(per_token_seconds, costs)) is None:
        return when_full
    usable = 1 - costs.step_seconds / slowest
    when_slow = decode / usable, costs.byte_seconds / usable
    return max(when_full, when_slow, key=lambda each: each[0] + each[1] * size)


def _flat(effort: Effort) -> list[float]:
    products = effort.products + [0] * (12 - len(effort.products))
    counts = effort.samples, effort.requests, effort.tokens, effort.kv_cache, effort.kv_requests
    return [*counts, *products]


def _least_squares(rows: list[list[float]]) -> list[float]:
    """With no cost below 0. `rows` are the normal equations, few enough to try each subset of."""
    for index, ridge in enumerate(RIDGE):
        rows[index][index] *= 1 + ridge
    best, most_explained = [0.0] * len(rows), 0.0
    for count in (1, 2, 3):
        for used in combinations(range(len(rows)), count):
            solved = _solve([[rows[i][j] for j in (*used, -1)] for i in used])
            if solved is None or min(solved) < 0:
                continue
            costs = dict(zip(used, solved, strict=True))
            if (explained := sum(c * rows[i][-1] for i, c in costs.items())) > most_explained:
                best, most_explained = [costs.get(i, 0) for i in range(len(rows))], explained
    return best


def _solve(rows: list[list[float]]) -> list[float] | None:
    for index in range(len(rows)):
        if (pivot := rows[index][index]) <= 0:
            return None
        unit = [each / pivot for each in rows[index]]
        rows = [[a - row[index] * b for a, b in zip(row, unit, strict=True)] for row in rows]
        rows[index] = unit
    return [row[-1] for row in rows]
