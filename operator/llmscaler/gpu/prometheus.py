"""Evidence from an exporter's series in Prometheus."""

import json
from dataclasses import dataclass

from llmscaler.api.gpus import GpuReport
from llmscaler.gpu import series
from llmscaler.gpu.settings import Exporter
from llmscaler.promql import Prometheus, QueryError

# Prometheus repeats a series' last sample for five minutes. We take none older than this.
MAX_SAMPLE_AGE_SECONDS = 15


@dataclass(frozen=True)
class ExporterInPrometheus:
    prometheus: Prometheus
    exporter: Exporter
    node: str
    min_interval_seconds: float = 2.0

    async def read(self) -> GpuReport:
        max_age = self.exporter.refresh_seconds + MAX_SAMPLE_AGE_SECONDS
        try:
            found = await self.prometheus.query(self._query())
        except QueryError as error:
            return series.report(self.exporter, [], max_age, str(error))
        targets = {_target(e.labels): e.labels for e in found if e.labels.get("__name__") == "up"}
        pairs = [
            (_without_own_pod(each.labels, targets.get(_target(each.labels))), each.value)
            for each in found
            if each.labels.get("__name__") != "up"
        ]
        return series.report(self.exporter, pairs, max_age)

    def _query(self) -> str:
        selectors = (
            f"{metric}{{{label}={json.dumps(self.node)}}}"
            for metric in self.exporter.metrics
            for label in self.exporter.node_labels
        )
        fresh = " or ".join(
            f"({each} and time() - timestamp({each}) <= {MAX_SAMPLE_AGE_SECONDS})"
            for each in selectors
        )
        return f"{fresh} or (up and on(job, instance) ({fresh}))"


def _target(labels: series.Labels) -> tuple[str | None, str | None]:
    return labels.get("job"), labels.get("instance")


def _without_own_pod(labels: series.Labels, target: series.Labels | None) -> series.Labels:
    """Prometheus adds the name of the pod that it has scraped, which owns no GPU."""
    # With no `up` series, any pod may be that one.
    own = target if target is not None else {"pod": labels.get("pod", "")}
    names_of_pods = ("pod", "pod_name")
    return {k: v for k, v in labels.items() if k not in names_of_pods or v != own.get(k)}
