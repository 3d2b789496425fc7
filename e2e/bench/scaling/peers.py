"""Other people's rules, rebuilt from their descriptions. Each is asked once a second."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from statistics import fmean

from llmscaler.api.traffic import Target
from llmscaler.simulator.cluster import Cluster
from llmscaler.simulator.engine import Profile, Request
from llmscaler.simulator.replay import Arrival, percentile

MOST_REPLICAS = 64


def work_by_second(trace: Sequence[Arrival], profile: Profile) -> list[float]:
    """From the true costs, in seconds of a replica whose KV cache is full."""
    work = [0.0] * (int(trace[-1].seconds) + 1)
    for seconds, prompt, output in trace:
        share = profile.step_seconds * (prompt + output) / profile.kv_tokens
        token = profile.request_seconds + profile.context_seconds * (prompt + output / 2) + share
        work[int(seconds)] += profile.prefill_work(prompt) + output * token
    return work


def _bounded(size: float, most: int = MOST_REPLICAS) -> int:
    return min(max(math.ceil(size), 1), most)


@dataclass
class Hpa:
    """On requests in flight, with a metric that has no lag."""

    target: float
    window_seconds: int = 300
    most: int = MOST_REPLICAS
    _answers: deque[int] = field(default_factory=deque)

    def __call__(self, cluster: Cluster) -> int:
        size = cluster.size
        if cluster.now % 15:
            return size
        wanted = cluster.open_requests / self.target
        answer = size if abs(wanted / size - 1) <= 0.1 else math.ceil(wanted)
        # It counts the size that it finds as its first answer.
        self._answers.extend([answer] if self._answers else [size, answer])
        while len(self._answers) > self.window_seconds // 15 + 1:
            self._answers.popleft()
        grown = min(answer, size + max(size, 4))
        return _bounded(grown if answer > size else min(max(self._answers), size), self.most)


@dataclass
class Kpa:
    target: float
    _readings: deque[int] = field(default_factory=lambda: deque(maxlen=60))
    _panics_until: float = 0

    def __call__(self, cluster: Cluster) -> int:
        self._readings.appendleft(cluster.open_requests)
        if cluster.now % 2:
            return cluster.size
        ready = max(len(cluster.serving), 1)
        stable, panic = (math.ceil(fmean(islice(self._readings, n)) / self.target) for n in (60, 6))
        if panic >= 2 * ready:
            self._panics_until = cluster.now + 60
        # As after its own restart, it does not shrink before it has a whole window.
        if cluster.now < max(self._panics_until, 60):
            return _bounded(max(stable, panic, cluster.size))
        return _bounded(max(stable, ready // 2))


def _shares_of_target(
    ended: Sequence[Request], target: Target, cluster: Cluster
) -> list[list[float]]:
    served = [each for each in ended if each.ended < math.inf]
    idle = cluster.profile.idle_prefill
    firsts = (
        (each.first_token - each.arrived) / (target.first_token_seconds + idle(each.prompt))
        for each in served
    )
    pace = target.per_token_seconds or math.inf
    rests = ((each.ended - each.first_token) / (pace * each.output + 1) for each in served)
    return [sorted(firsts), sorted(rests)]


@dataclass
class DynamoPlanner:
    """Its SLA mode, with the constant predictor and the engine's true costs, and its 5 s loop."""

    utilization: float
    work: Sequence[float]
    target: Target
    _floor: int = 0
    _seen: int = 0

    def __call__(self, cluster: Cluster) -> int:
        size, now = cluster.size, int(cluster.now)
        if now % 180 == 0 or not self._floor:
            self._floor = _bounded(sum(self.work[now - 180 : now]) / 180 / self.utilization)
            self._floor = self._floor if now >= 180 else size
        if now % 5:
            return size
        ended, self._seen = cluster.ended[self._seen :], len(cluster.ended)
        if size < self._floor or len(cluster.serving) != size:
            return max(size, self._floor)
        shares = _shares_of_target(ended, self.target, cluster)
        # "Every engine misses" and "all are under 80%", as the best and the worst tenth.
        misses = any((percentile(each, 10) or 0) > 1 for each in shares)
        has_room = all((percentile(each, 90) or 0) < 0.8 for each in shares)
        return _bounded(max(size + misses - has_room, self._floor))


@dataclass
class LlmdSlo:
    # Both of its thresholds, 0.55 and 0.40, are multiplied by this.
    scale: float
    target: Target
    _signals: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    _answers: deque[int] = field(default_factory=lambda: deque(maxlen=13))
    _seen: int = 0
    _grown_at: float = -math.inf
    _shrunk_at: float = -math.inf

    def __call__(self, cluster: Cluster) -> int:
        size, now = cluster.size, cluster.now
        if now % 15:
            return size
        ended, self._seen = cluster.ended[self._seen :], len(cluster.ended)
        shares = _shares_of_target(ended, self.target, cluster)
        self._signals.append(min(max(percentile(each, 90) or 0 for each in shares), 2))
        signal, high, low = fmean(self._signals), 0.55 * self.scale, 0.4 * self.scale
        more = max(math.ceil(signal * len(cluster.serving) / high - size), 0)
        fewer = max(math.floor(size * (1 - signal / low)), 0)
        self._answers.extend([size + more - fewer] if self._answers else [size, size])
        if (wanted := min(list(self._answers)[-3:])) > size and now - self._grown_at >= 60:
            self._grown_at = now
            return _bounded(min(wanted, size + max(size, 4)))
        if max(self._answers) < size and now - self._shrunk_at >= 120:
            self._shrunk_at = now
            return _bounded(size - 1)
        return size


class Oracle:
    """Knows the work to come, and starts pods ahead of it. A plan, and no proven bound."""

    def __init__(self, utilization: float, work: Sequence[float], span_seconds: int) -> None:
        totals, last = [0, *accumulate(work)], len(work)
        spans = (
            (max(t - span_seconds // 2, 0), min(t + span_seconds // 2, last)) for t in range(last)
        )
        self._needs = [(totals[b] - totals[a]) / (b - a) / utilization for a, b in spans]

    def __call__(self, cluster: Cluster) -> int:
        now = int(cluster.now)
        return _bounded(max(self._needs[now : now + int(cluster.start_seconds) + 2], default=1))
