"""The operator's health route and its Prometheus metrics."""

from contextlib import AbstractAsyncContextManager, nullcontext

from aiohttp import hdrs, web
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Gauge,
    ProcessCollector,
    generate_latest,
)

from llmscaler.controller import queue
from llmscaler.controller.cache import Cache
from llmscaler.controller.census import Census
from llmscaler.controller.tallies import Tallies
from llmscaler.kube import term
from llmscaler.serving import listening

LEADER = Gauge("llmscaler_leader", "1 on the replica that reconciles.", registry=None)


def serving(cache: Cache, port: int | None) -> AbstractAsyncContextManager[None]:
    if not port:
        return nullcontext()
    tallies, registry = Tallies(cache), CollectorRegistry()
    cache.on_pod_update = tallies.count
    ProcessCollector(registry=registry)
    for collector in (Census(cache), tallies, LEADER, queue.DURATIONS, queue.CRASHES, term.WRITES):
        registry.register(collector)

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def metrics(_: web.Request) -> web.Response:
        page = generate_latest(registry)
        return web.Response(body=page, headers={hdrs.CONTENT_TYPE: CONTENT_TYPE_PLAIN_0_0_4})

    app = web.Application()
    app.add_routes([web.get("/healthz", health), web.get("/metrics", metrics)])
    return listening(app, port)
