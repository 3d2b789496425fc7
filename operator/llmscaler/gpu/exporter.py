"""Evidence from the exporter's pod on the node. Its Service would answer for any node."""

import asyncio
from dataclasses import dataclass

import httpx

from llmscaler.api import names
from llmscaler.api.gpus import GpuReport
from llmscaler.common.prometheus_text import samples
from llmscaler.gpu import series
from llmscaler.gpu.settings import Exporter

DEADLINE_SECONDS = 5


@dataclass(frozen=True)
class ExporterPod:
    client: httpx.AsyncClient
    exporter: Exporter
    ip: str
    min_interval_seconds: float = 1.0

    async def read(self) -> GpuReport:
        exporter = self.exporter
        url = f"http://{names.host_port(self.ip, exporter.port)}/metrics"
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                page = (await self.client.get(url)).raise_for_status().text
        except (httpx.HTTPError, TimeoutError) as error:
            cause = f"the exporter did not answer: {type(error).__name__}"
            return series.report(exporter, [], exporter.refresh_seconds, cause)
        found = next(filter(None, (samples(page, name) for name in exporter.metrics)), [])
        pairs = [(sample.labels, sample.value) for sample in found]
        return series.report(exporter, pairs, exporter.refresh_seconds)
