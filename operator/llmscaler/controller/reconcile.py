"""The loop: observe, plan, apply. It is level-triggered, so a missed event costs only time."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime

import aiohttp
import httpx

from llmscaler.api.signing import Signer
from llmscaler.common.http_client import PlainTransport
from llmscaler.config import Settings
from llmscaler.controller.apply import Applier
from llmscaler.controller.cluster.cache import Cache
from llmscaler.controller.cluster.crd_check import CrdCheck
from llmscaler.controller.dependencies import Dependencies
from llmscaler.controller.gpu.nodes import Nodes
from llmscaler.controller.gpu.readers import GpuReaders
from llmscaler.controller.gpu.taints import LeakTaints
from llmscaler.controller.observe import Observer, Snapshot
from llmscaler.controller.ownership import OwnerRefManager
from llmscaler.controller.queue import WorkQueue
from llmscaler.controller.sources.pod_events import PodEvents
from llmscaler.controller.sources.promql_poller import PromQLPoller
from llmscaler.controller.sources.routers import Routers
from llmscaler.controller.sources.sidecars import Sidecars
from llmscaler.kube.client import Kube
from llmscaler.kube.store import Key
from llmscaler.plan.autoscaling.signals import LoadDigest
from llmscaler.plan.decide import decide
from llmscaler.promql import Prometheus

REQUEUE_SECONDS = 1.0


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
        prometheus = Prometheus(settings.prometheus) if settings.prometheus else None
        readers = GpuReaders(settings.gpu_evidence, cache, client, prometheus, signer, tasks)
        nodes = Nodes(cache, readers, settings.max_tainted_nodes, settings.departure_taints)
        deps = Dependencies(
            kube=kube,
            cache=cache,
            crd=CrdCheck(kube, on_change=wake_all),
            sidecars=Sidecars(session, tasks, signer, on_change=queue.add),
            promql=PromQLPoller(prometheus, tasks, on_change=queue.add),
            routers=Routers(kube, client, tasks, on_change=queue.add),
            gpu_readers=readers,
            nodes=nodes,
            taints=LeakTaints(kube, cache, readers, nodes),
            signer=signer,
            settings=settings.pods,
            pod_events=PodEvents(kube, tasks, on_change=queue.add),
        )
        # Before any pod is judged, or its GPUs would be Unverified for want of a source.
        await readers.discover(kube)
        await deps.crd.check()
        tasks.create_task(readers.keep_discovering(kube))
        tasks.create_task(deps.crd.keep_checking())
        tasks.create_task(deps.taints.keep_lifting())
        cache.on_change = queue.add
        wake_all()
        await queue.run(lambda key: reconcile(key, deps, datetime.now(UTC)))


async def reconcile(key: Key, deps: Dependencies, now: datetime) -> float | None:
    """Returns after how many seconds to look again."""
    if not await deps.cache.satisfy_expectations(deps.kube, key):
        return REQUEUE_SECONDS
    if not await OwnerRefManager(deps.kube, deps.cache, key).claim():
        return REQUEUE_SECONDS
    snapshot = Observer(deps).observe(key)
    uid = snapshot.deployment["metadata"]["uid"] if snapshot.deployment else None
    snapshot = replace(snapshot, world=deps.demands.with_latency(key, uid, snapshot.world, now))
    _follow(key, snapshot, deps, now)
    if problem := await deps.crd.problem_with(key, snapshot.deployment):
        snapshot = snapshot.without_spec(problem)
    plan = decide(snapshot.world, now)
    succeeded = await Applier(deps, snapshot, now).run(plan)
    delays = [(plan.due - now).total_seconds()] if plan.due else []
    delays += [REQUEUE_SECONDS] if plan.waiting or not succeeded else []
    return min(delays, default=None)


def _follow(key: Key, snapshot: Snapshot, deps: Dependencies, now: datetime) -> None:
    """Starts and stops what runs beside the loop, so that it tracks what the snapshot names."""
    world = snapshot.world
    spec = world.deployment.spec if world.deployment else None
    digest = LoadDigest(world, spec.autoscaling) if spec and spec.autoscaling else None
    ips = {pod.uid: pod.ip for pod in world.pods + world.proxies if pod.ip and not pod.ended}
    deps.rejections.follow(key, snapshot.deployment)
    deps.promql.follow(key, world.answers.keys())
    deps.routers.follow(key, world.routers.keys())
    deps.pod_events.follow(key, world.pods + world.proxies, now)
    deps.sidecars.follow(key, ips, digest)
