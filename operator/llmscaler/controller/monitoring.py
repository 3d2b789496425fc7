"""The operator's health route and its Prometheus metrics."""

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass

from aiohttp import hdrs, web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from llmscaler.api.status import Leak
from llmscaler.controller import leak_record
from llmscaler.controller.cache import Cache
from llmscaler.controller.parse import stored_status
from llmscaler.kube.store import key_of
from llmscaler.serving import listening


@dataclass
class _Leaks(Collector):
    """Read off the cluster's objects, so it is right after a restart and on every replica."""

    cache: Cache

    def collect(self) -> Iterator[Metric]:
        gauge = GaugeMetricFamily(
            "llmscaler_gpu_leaked_mib",
            "Memory that was left on a GPU when a pod ended, and has not been seen freed.",
            labels=["namespace", "llmdeployment", "node", "device", "holder"],
        )
        leaks = {(*where, leak.device, leak.holder): leak.used_mib for where, leak in self._leaks()}
        for labels, mib in leaks.items():
            gauge.add_metric(labels, mib)
        yield gauge

    def _leaks(self) -> Iterator[tuple[tuple[str, str, str], Leak]]:
        for body in self.cache.deployments.all():
            for verdict in stored_status(body).gpu_verdicts:
                for leak in verdict.leaks or []:
                    yield (*key_of(body), verdict.node), leak
        for node in self.cache.tainted_nodes():
            for entry in leak_record.read(node):
                yield (entry.namespace, entry.deployment, node["metadata"]["name"]), entry.leak


def serving(cache: Cache, port: int | None) -> AbstractAsyncContextManager[None]:
    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def metrics(_: web.Request) -> web.Response:
        page = generate_latest(_Leaks(cache))
        return web.Response(body=page, headers={hdrs.CONTENT_TYPE: CONTENT_TYPE_PLAIN_0_0_4})

    app = web.Application()
    app.add_routes([web.get("/healthz", health), web.get("/metrics", metrics)])
    return listening(app, port) if port else nullcontext()
