"""The operator's health route and its Prometheus metrics.

All are read off the cluster's objects, so they are right after a restart and on every replica.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import get_args

from aiohttp import hdrs, web
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Gauge,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from llmscaler.api.base import Json
from llmscaler.api.status import Outcome
from llmscaler.common.http_server import listening
from llmscaler.controller import queue
from llmscaler.controller.cluster.cache import Cache
from llmscaler.kube import leader_election
from llmscaler.kube.store import Key, key_of
from llmscaler.state import leak_annotation
from llmscaler.state.parse import progress_of

LEADER = Gauge("llmscaler_leader", "1 on the replica that reconciles.", registry=None)

_KEY_LABELS = ("namespace", "llmdeployment")
_SIZES = {
    "desired": "desiredReplicas",
    "current": "replicas",
    "ready": "readyReplicas",
    "updated": "updatedReplicas",
}


def endpoint(cache: Cache, port: int | None) -> AbstractAsyncContextManager[None]:
    if not port:
        return nullcontext()
    counters, registry = ProgressCollector(cache), CollectorRegistry()
    cache.on_pod_update = counters.count
    ProcessCollector(registry=registry)
    loop_metrics = (LEADER, queue.DURATIONS, queue.CRASHES, leader_election.WRITES)
    for collector in (StateCollector(cache), counters, *loop_metrics):
        registry.register(collector)

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def metrics(_: web.Request) -> web.Response:
        page = generate_latest(registry)
        return web.Response(body=page, headers={hdrs.CONTENT_TYPE: CONTENT_TYPE_PLAIN_0_0_4})

    app = web.Application()
    app.add_routes([web.get("/healthz", health), web.get("/metrics", metrics)])
    return listening(app, port)


@dataclass(eq=False)
class StateCollector(Collector):
    """Gauges of what the cache holds now."""

    cache: Cache

    def collect(self) -> Iterator[Metric]:
        statuses = {key_of(body): body.get("status", {}) for body in self.cache.deployments.all()}
        yield _sizes(statuses)
        yield _conditions(statuses)
        yield self._at_maximum()
        yield from self._latency()
        yield self._leaks(statuses)
        yield from self._leaving()

    def _at_maximum(self) -> Metric:
        gauge = _gauge("at_maximum", "1 if its autoscaler or HPA may add no more ranks.")
        for body in self.cache.deployments.all():
            key, spec = key_of(body), body.get("spec", {})
            hpa = next(iter(self.cache.hpas.group(key)), None)
            bounds = hpa["spec"] if hpa else spec.get("autoscaling", {})
            # With one size to choose from, being at it says nothing.
            if bounds.get("maxReplicas", 0) > max(bounds.get("minReplicas", 1), 1):
                gauge.add_metric(key, spec["replicas"] >= bounds["maxReplicas"])
        return gauge

    def _latency(self) -> Iterator[Metric]:
        needed = _gauge("replicas_needed", "The size that autoscaling.latency calls for.")
        on_time = _gauge("on_time_ratio", "The share of recent requests that were on time.")
        target = _gauge("on_time_target_ratio", "The share that should be.")
        for body in self.cache.deployments.all():
            if asked := body.get("spec", {}).get("autoscaling", {}).get("latency"):
                key, found = (
                    key_of(body),
                    body.get("status", {}).get("autoscaling", {}).get("latency", {}),
                )
                target.add_metric(key, asked["percent"] / 100)
                if "replicasNeeded" in found:
                    needed.add_metric(key, found["replicasNeeded"])
                if "onTimePercent" in found:
                    on_time.add_metric(key, found["onTimePercent"] / 100)
        yield from (needed, on_time, target)

    def _leaks(self, statuses: dict[Key, Json]) -> Metric:
        gauge = _gauge(
            "gpu_leaked_mib",
            "Memory that was left on a GPU when a pod ended, and has not been seen freed.",
            *("node", "device", "holder"),
        )
        leaks = {
            (*key, verdict["node"], leak["device"], leak["holder"]): leak["usedMib"]
            for key, status in statuses.items()
            for verdict in status.get("gpuVerdicts", [])
            for leak in verdict.get("leaks", [])
        }
        for node in self.cache.tainted_nodes():
            for entry in leak_annotation.read(node):
                where = entry.namespace, entry.deployment, node["metadata"]["name"]
                leaks[*where, entry.leak.device, entry.leak.holder] = entry.leak.used_mib
        for labels, mib in leaks.items():
            gauge.add_metric(labels, mib)
        return gauge

    def _leaving(self) -> Iterator[Metric]:
        # Not `pod`, which Prometheus gives to the pod that it scrapes.
        age = _gauge("pod_leaving_seconds", "How long a pod has been leaving.", "engine_pod")
        limit = _gauge(
            "pod_leaving_limit_seconds", "Its time to drain, stop and release.", "engine_pod"
        )
        for key in self.cache.known():
            for pod in self.cache.pods.group(key):
                if since := _leaving_since(pod):
                    labels = (*key, pod["metadata"]["name"])
                    age.add_metric(labels, max(time.time() - since, 0))
                    limit.add_metric(labels, pod["spec"]["terminationGracePeriodSeconds"])
        yield age
        yield limit


def _sizes(statuses: dict[Key, Json]) -> Metric:
    gauge = _gauge("replicas", "Ranks, as in the status.", "state")
    for key, status in statuses.items():
        for state, field in _SIZES.items():
            gauge.add_metric((*key, state), status.get(field, 0))
    return gauge


def _conditions(statuses: dict[Key, Json]) -> Metric:
    gauge = _gauge("condition", "1 for each condition in the status.", "type", "status", "reason")
    for key, status in statuses.items():
        for each in status.get("conditions", []):
            gauge.add_metric((*key, each["type"], each["status"], each["reason"]), 1)
    return gauge


def _leaving_since(pod: Json) -> float | None:
    if since := progress_of(pod).leaving_since:
        return since.timestamp()
    # No operator has noted it, which is no reason to leave it out.
    if deadline := pod["metadata"].get("deletionTimestamp"):
        grace: int = pod["metadata"].get("deletionGracePeriodSeconds", 0)
        return datetime.fromisoformat(deadline).timestamp() - grace
    return None


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"llmscaler_{name}", meaning, labels=[*_KEY_LABELS, *labels])


class ProgressCollector(Collector):
    """Counters of the changes that the watch has shown in pods' progress."""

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
            "llmscaler_requests_cut",
            "Requests cut as their engine was stopped.",
            labels=_KEY_LABELS,
        )
        verdicts = CounterMetricFamily(
            "llmscaler_gpu_verdicts", "Pods that have left.", labels=[*_KEY_LABELS, "outcome"]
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
