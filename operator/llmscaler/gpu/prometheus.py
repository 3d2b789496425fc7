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
        return series.report(self.exporter, [(each.labels, each.value) for each in found], max_age)

    def _query(self) -> str:
        selectors = (
            f"{metric}{{{label}={json.dumps(self.node)}}}"
            for metric in self.exporter.metrics
            for label in self.exporter.node_labels
        )
        return " or ".join(
            f"({each} and time() - timestamp({each}) <= {MAX_SAMPLE_AGE_SECONDS})"
            for each in selectors
        )
