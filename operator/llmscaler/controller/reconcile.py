"""The loop: observe, plan, apply. It is level-triggered, so a missed event costs only time."""

import asyncio
from datetime import UTC, datetime

import aiohttp
import httpx

from llmscaler.api.signing import Signer
from llmscaler.common.http_client import PlainTransport
from llmscaler.config import Settings
from llmscaler.controller.apply import Applier
from llmscaler.controller.cluster.cache import Cache
from llmscaler.controller.cluster.crd_check import Schema
from llmscaler.controller.dependencies import Dependencies
from llmscaler.controller.gpu.nodes import Nodes
from llmscaler.controller.gpu.readers import Evidence
from llmscaler.controller.gpu.taints import Quarantine
from llmscaler.controller.observe import Observer
from llmscaler.controller.ownership import Claim
from llmscaler.controller.queue import WorkQueue
from llmscaler.controller.sources.promql_poller import Queries
from llmscaler.controller.sources.routers import Routers
from llmscaler.controller.sources.sidecars import Sidecars
from llmscaler.kube.client import Kube
from llmscaler.kube.store import Key
from llmscaler.plan.decide import decide
from llmscaler.promql import Prometheus

LOOK_AGAIN_SECONDS = 1.0


async def reconcile_forever(kube: Kube, cache: Cache, signer: Signer, settings: Settings) -> None:
    queue = WorkQueue()

    def wake_all() -> None:
        for key in cache.known():
            queue.add(key)

    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
        httpx.AsyncClient(transport=PlainTransport()) as client,
        asyncio.TaskGroup() as tasks,
    ):
        sidecars = Sidecars(session, tasks, signer, on_change=queue.add)
        prometheus = Prometheus(settings.prometheus) if settings.prometheus else None
        queries = Queries(prometheus, tasks, on_change=queue.add)
        evidence = Evidence(settings.gpu_evidence, cache, client, prometheus, signer, tasks)
        nodes = Nodes(cache, evidence, settings.max_tainted_nodes)
        quarantine = Quarantine(kube, nodes)
        routers = Routers(kube, client, tasks, on_change=queue.add)
        schema = Schema(kube, on_change=wake_all)
        observer = Observer(
            *(cache, sidecars, nodes, queries, routers, schema),
            public_key=signer.public_pem,
            settings=settings.pods,
        )
        means = Dependencies(
            kube, cache, sidecars, routers, evidence, quarantine, signer, settings.pods
        )

        # Before any pod is judged, or its GPUs would be Unverified for want of a source.
        await evidence.discover(kube)
        await schema.check()
        tasks.create_task(evidence.keep_discovering(kube))
        tasks.create_task(schema.keep_checking())
        tasks.create_task(quarantine.keep_lifting())
        cache.on_change = queue.add
        wake_all()
        await queue.run(lambda key: reconcile(key, observer, means, datetime.now(UTC)))


async def reconcile(
    key: Key, observer: Observer, means: Dependencies, now: datetime
) -> float | None:
    """Returns after how many seconds to look again."""
    if not await means.cache.settle_doubt(means.kube, key):
        return LOOK_AGAIN_SECONDS
    if not await Claim(means.kube, means.cache, key).settle():
        return LOOK_AGAIN_SECONDS
    snapshot = observer.observe(key)
    if doubt := await observer.schema.doubt_about(key, snapshot.deployment):
        snapshot = snapshot.without_spec(doubt)
    plan = decide(snapshot.world, now)
    succeeded = await Applier(means, snapshot, now).run(plan)
    delays = [(plan.due - now).total_seconds()] if plan.due else []
    delays += [LOOK_AGAIN_SECONDS] if plan.waiting or not succeeded else []
    return min(delays, default=None)
