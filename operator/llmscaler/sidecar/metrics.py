"""Prometheus metrics that are the same for every engine. What is unknown is left out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from llmscaler.api import names

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4
LABEL = "llmdeployment"


@dataclass(frozen=True)
class Readings:
    in_flight: int | None = None
    queued: int | None = None
    kv_cache: float | None = None
    ranks: int | None = None
    responses: Mapping[int, int] = field(default_factory=dict)
    others: Sequence[Metric] = ()


@dataclass
class _Page(Collector):
    deployment: str
    readings: Readings

    def collect(self) -> Iterator[Metric]:
        readings = self.readings
        for name, value, meaning in (
            (
                names.IN_FLIGHT_METRIC,
                readings.in_flight,
                "Unanswered requests, queued ones included.",
            ),
            (names.QUEUED_METRIC, readings.queued, "Requests waiting in the proxy or the engine."),
            (names.KV_CACHE_METRIC, readings.kv_cache, "KV cache in use, 0 to 1, over all ranks."),
            ("llmscaler_ranks_serving", readings.ranks, "Ranks that serve behind this pod."),
        ):
            if value is not None:
                gauge = GaugeMetricFamily(name, meaning, labels=[LABEL])
                gauge.add_metric([self.deployment], value)
                yield gauge
        responses = CounterMetricFamily(
            "llmscaler_replies", "Replies by status.", labels=[LABEL, "code"]
        )
        for code, count in readings.responses.items():
            responses.add_metric([self.deployment, str(code)], count)
        yield responses
        yield from readings.others


def page(deployment: str, readings: Readings) -> bytes:
    return generate_latest(_Page(deployment, readings))
