"""The operator process. Every replica watches; the one that holds the Lease writes."""

import asyncio
import logging
import secrets
import socket

from llmscaler.api.signing import Signer
from llmscaler.controller import monitoring, signing_key, watches
from llmscaler.controller.cache import Cache
from llmscaler.controller.reconcile import reconcile_forever
from llmscaler.controller.settings import Settings
from llmscaler.kube.client import Kube
from llmscaler.kube.lease import Lease
from llmscaler.metrics_api import server as metrics_api


async def main(settings: Settings) -> None:
    logging.getLogger("kopf").setLevel(logging.WARNING)
    async with Kube.connect() as kube:
        cache = Cache(settings.namespace)
        async with monitoring.serving(cache, settings.health_port):
            await watches.run_beside(cache, lambda: _work(kube, cache, settings))


async def _work(kube: Kube, cache: Cache, settings: Settings) -> None:
    key_name = f"{settings.name}-signing-key"
    signer = await signing_key.load_or_create(kube, settings.namespace, key_name)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(cache.keep_correct(kube))
        tasks.create_task(_lead(kube, cache, signer, settings))
        if port := settings.metrics_api_port:
            host = f"{settings.name}-metrics.{settings.namespace}.svc"
            tasks.create_task(metrics_api.serve(kube, signer.derive("metrics-api"), host, port))


async def _lead(kube: Kube, cache: Cache, signer: Signer, settings: Settings) -> None:
    identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
    lease = Lease(kube, settings.namespace, settings.name, identity)
    while True:
        try:
            async with lease.held():
                # A standby's watches may lag, and a pod missing from them would be made twice.
                await cache.relist(kube)
                await reconcile_forever(kube, cache, signer, settings)
        except TimeoutError:
            logging.getLogger(__name__).warning("lost the Lease: standing by")
