"""Evidence from the exporter's pod on the node. Its Service would answer for any node."""

import asyncio
from dataclasses import dataclass

import httpx

from llmscaler.api import names
from llmscaler.api.gpus import GpuReport
from llmscaler.exposition import samples
from llmscaler.gpu import series
from llmscaler.gpu.settings import Exporter
from llmscaler.replies import UNCOMPRESSED, TooLongError, content_of

DEADLINE_SECONDS = 5


@dataclass(frozen=True)
class ExporterPod:
    client: httpx.AsyncClient
    exporter: Exporter
    ip: str
    min_interval_seconds: float = 1.0

    async def read(self) -> GpuReport:
        exporter = self.exporter
        try:
            page = await self._page()
        except (httpx.HTTPError, TimeoutError, TooLongError) as error:
            cause = f"the exporter did not answer: {type(error).__name__}"
            return series.report(exporter, [], exporter.refresh_seconds, cause)
        found = next(filter(None, (samples(page, name) for name in exporter.metrics)), [])
        pairs = [(sample.labels, sample.value) for sample in found]
        return series.report(exporter, pairs, exporter.refresh_seconds)

    async def _page(self) -> str:
        url = f"http://{names.host_port(self.ip, self.exporter.port)}/metrics"
        async with (
            asyncio.timeout(DEADLINE_SECONDS),
            self.client.stream("GET", url, headers=UNCOMPRESSED) as reply,
        ):
            return (await content_of(reply.raise_for_status())).decode(errors="replace")
