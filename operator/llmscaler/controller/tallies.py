"""Counters of what is written on pods. Every replica watches those, so all count alike."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from llmscaler.api.base import Json
from llmscaler.api.status import Outcome
from llmscaler.controller.cache import Cache
from llmscaler.controller.parse import progress_of
from llmscaler.kube.store import Key

SUBJECT = ("namespace", "llmdeployment")


class Tallies(Collector):
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._counts: dict[Key, Counter[str]] = defaultdict(Counter)

    def count(self, key: Key, old: Json, new: Json) -> None:
        before, after = progress_of(old), progress_of(new)
        if after.cut > before.cut:
            self._count(key, "cut", after.cut - before.cut)
        if after.verdict and not before.verdict:
            self._count(key, after.verdict.outcome, 1)

    def collect(self) -> Iterator[Metric]:
        cut = CounterMetricFamily(
            "llmscaler_requests_cut", "Requests cut as their engine was stopped.", labels=SUBJECT
        )
        verdicts = CounterMetricFamily(
            "llmscaler_gpu_verdicts", "Pods that have left.", labels=[*SUBJECT, "outcome"]
        )
        # Zeroes too: Prometheus sees no increase in a series' first sample.
        for key in self._cache.known():
            counts = self._counts.get(key, Counter())
            cut.add_metric(key, counts["cut"])
            for outcome in get_args(Outcome):
                verdicts.add_metric((*key, outcome), counts[outcome])
        yield cut
        yield verdicts

    def _count(self, key: Key, what: str, amount: int) -> None:
        if key not in self._counts:
            for gone in self._counts.keys() - self._cache.known():
                del self._counts[gone]
        self._counts[key][what] += amount
