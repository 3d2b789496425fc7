"""The loop: observe, plan, apply. It is level-triggered, so a missed event costs only time."""

import asyncio
from datetime import UTC, datetime

import aiohttp
import httpx

from llmscaler.api.signing import Signer
from llmscaler.controller.apply import Application
from llmscaler.controller.cache import Cache
from llmscaler.controller.evidence import Evidence
from llmscaler.controller.means import Means
from llmscaler.controller.nodes import Nodes
from llmscaler.controller.observe import Observer
from llmscaler.controller.quarantine import Quarantine
from llmscaler.controller.queries import Queries
from llmscaler.controller.queue import WorkQueue
from llmscaler.controller.settings import Settings
from llmscaler.controller.sidecars import Sidecars
from llmscaler.kube.client import Kube
from llmscaler.kube.store import Key
from llmscaler.plan.decide import decide
from llmscaler.promql import Prometheus

LOOK_AGAIN_SECONDS = 1.0


async def reconcile_forever(kube: Kube, cache: Cache, signer: Signer, settings: Settings) -> None:
    queue = WorkQueue()
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
        httpx.AsyncClient(trust_env=False) as client,
        asyncio.TaskGroup() as tasks,
    ):
        sidecars = Sidecars(session, tasks, signer, on_change=queue.add)
        prometheus = Prometheus(settings.prometheus) if settings.prometheus else None
        queries = Queries(prometheus, tasks, on_change=queue.add)
        evidence = Evidence(settings.gpu_evidence, cache, client, prometheus, signer, tasks)
        nodes = Nodes(cache, evidence, settings.max_tainted_nodes)
        quarantine = Quarantine(kube, nodes)
        observer = Observer(cache, sidecars, nodes, queries, signer.public_pem)
        means = Means(kube, cache, sidecars, evidence, quarantine, signer, settings.pods)

        async def reconcile(key: Key) -> float | None:
            snapshot = observer.observe(key)
            plan = decide(snapshot.world, datetime.now(UTC))
            succeeded = await Application(means, snapshot).run(plan)
            return LOOK_AGAIN_SECONDS if plan.waiting or not succeeded else None

        # Before any pod is judged, or its GPUs would be Unverified for want of a source.
        await evidence.discover(kube)
        tasks.create_task(evidence.keep_discovering(kube))
        tasks.create_task(quarantine.keep_lifting())
        cache.on_change = queue.add
        for key in cache.known():
            queue.add(key)
        await queue.run(reconcile)
