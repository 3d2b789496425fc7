"""Gauges read off the cluster's objects, so they are right after a restart and on every replica.

They read plain dictionaries, whose shape the API server has checked: a scrape parses no spec.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from llmscaler.api.base import Json
from llmscaler.controller import leak_record
from llmscaler.controller.cache import Cache
from llmscaler.controller.parse import progress_of
from llmscaler.controller.tallies import SUBJECT
from llmscaler.kube.store import Key, key_of

_SIZES = {
    "desired": "desiredReplicas",
    "current": "replicas",
    "ready": "readyReplicas",
    "updated": "updatedReplicas",
}


@dataclass(eq=False)
class Census(Collector):
    cache: Cache

    def collect(self) -> Iterator[Metric]:
        statuses = {key_of(body): body.get("status", {}) for body in self.cache.deployments.all()}
        yield _sizes(statuses)
        yield _conditions(statuses)
        yield self._at_maximum()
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
            for entry in leak_record.read(node):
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
    return GaugeMetricFamily(f"llmscaler_{name}", meaning, labels=[*SUBJECT, *labels])
