"""The operator process. Every replica watches; the one that holds the Lease writes."""

import asyncio
import gc
import logging
import secrets
import signal
import socket
import sys
from contextlib import suppress

from llmscaler.api.signing import Signer
from llmscaler.common.tasks import in_background
from llmscaler.config import Settings
from llmscaler.controller import metrics
from llmscaler.controller.cluster import watches
from llmscaler.controller.cluster.cache import Cache
from llmscaler.controller.cluster.signing_key import SigningKey, keep_agents_current
from llmscaler.controller.reconcile import reconcile_forever
from llmscaler.kube.client import Kube
from llmscaler.kube.kubeconfig import Access
from llmscaler.kube.leader_election import Lease
from llmscaler.metrics_api import server as metrics_api

log = logging.getLogger(__name__)

# More objects than a page of pods has. At the default of 700, collecting is most of a list's cost.
COLLECT_GARBAGE_EVERY = 50_000
# The API server stores JSON of up to 10,000 levels. One object that cannot be read ends a watch.
RECURSION_LIMIT = 12_000


async def main(settings: Settings, access: Access | None = None) -> None:
    gc.set_threshold(COLLECT_GARBAGE_EVERY)
    gc.freeze()
    sys.setrecursionlimit(RECURSION_LIMIT)
    stop = asyncio.Event()

    def take_signals() -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)

    take_signals()
    cache = Cache(settings.namespace, settings.watch_namespace)
    async with (
        Kube.connect(access) as kube,
        # Connections of its own, or a renewal could queue behind other requests that hang.
        Kube.connect(access) as for_lease,
        metrics.endpoint(cache, settings.health_port),
        in_background(
            watches.run_watches(kube, cache, take_signals),
            cache.outage.keep_watching(kube),
            _work(kube, for_lease, cache, settings),
        ),
    ):
        await stop.wait()


async def _work(kube: Kube, for_lease: Kube, cache: Cache, settings: Settings) -> None:
    """All that depends on the signing key, begun afresh whenever that is replaced."""
    identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
    lease = Lease(for_lease, settings.namespace, settings.name, identity)
    key = SigningKey(kube, settings.namespace, f"{settings.name}-signing-key")
    signer = await key.load_or_create(Signer())
    while True:
        jobs = [_lead(lease, kube, cache, signer, settings)]
        if port := settings.metrics_api_port:
            host = f"{settings.name}-metrics.{settings.namespace}.svc"
            jobs.append(metrics_api.serve(kube, signer.derive("metrics-api"), host, port))
        async with in_background(*jobs):
            signer = await key.wait_for_rotation(signer)


async def _lead(lease: Lease, kube: Kube, cache: Cache, signer: Signer, settings: Settings) -> None:
    while True:
        with suppress(TimeoutError):
            async with lease.held(kube) as fenced:
                # A standby's watches may lag, and a pod missing from them would be made twice.
                await cache.relist(fenced)
                with metrics.LEADER.track_inprogress():
                    async with in_background(keep_agents_current(fenced, cache, signer)):
                        await reconcile_forever(fenced, cache, signer, settings)
        log.warning("lost the Lease: standing by")
