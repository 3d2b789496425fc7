"""kopf runs the watches. Its handlers only feed the cache.

Its indexes, timers and peering are not used: indexes start in quadratic time and keep deleted
objects, timers add a finalizer, and peering is not a lock.
"""

import asyncio
import itertools
import logging
import ssl
from collections.abc import Callable
from typing import Any, cast

import aiohttp
import kopf
from kopf._cogs.structs.references import Insights

from llmscaler.api.base import Json
from llmscaler.controller.cluster.cache import Cache
from llmscaler.kube.client import PAGE_SIZE, Kube
from llmscaler.kube.kinds import Kind
from llmscaler.kube.store import Store

log = logging.getLogger(__name__)

RETRY_SECONDS = 1


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """kopf would copy every object twice for each event, for handlers of a kind that we lack."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


async def run_watches(kube: Kube, cache: Cache, take_signals: Callable[[], None]) -> None:
    """kopf claims SIGTERM each time that it starts, and `take_signals` takes it back."""
    logging.getLogger("kopf").setLevel(logging.WARNING)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(cache.keep_relisting(kube))
        # One kopf for each watch: when one of several fails, it leaves the others running wild.
        for kind, store in cache.stores.items():
            for source, namespace in cache.sources(kind):
                tasks.create_task(_keep_watching(kube, source, namespace, store, take_signals))


async def _keep_watching(
    kube: Kube, kind: Kind, namespace: str | None, store: Store, take_signals: Callable[[], None]
) -> None:
    # `kopf.operator` would end at an error in a stream, and cancel every task of ours with it.
    while True:
        insights = Insights()
        tasks = await _start_kopf(kube, kind, namespace, store, insights)
        take_signals()
        tasks.append(asyncio.create_task(_insist_on_discovery(insights)))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            endings = await asyncio.gather(*tasks, return_exceptions=True)
        errors = [each for each in endings if isinstance(each, Exception)]
        log.warning("the watch on %s ended, and starts again: %r", kind.plural, errors)
        await asyncio.sleep(RETRY_SECONDS)


async def _insist_on_discovery(insights: Insights) -> None:
    """kopf looks for a kind once, and an API server that is starting does not yet list them all."""
    await insights.ready_resources.wait()
    if not insights.watched_resources:
        raise LookupError("the API server does not serve that kind")
    await asyncio.Event().wait()


async def _start_kopf(
    kube: Kube, kind: Kind, namespace: str | None, store: Store, insights: Insights
) -> list[asyncio.Task[Any]]:
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.watching.chunk_size = PAGE_SIZE
    # Each object's worker holds its last event, whole, for as long as it lingers.
    settings.queueing.idle_timeout = 0.1
    settings.watching.connect_timeout = 10
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.networking.error_backoffs = itertools.repeat(RETRY_SECONDS)
    # Or kopf kills the process ten minutes after it has ended.
    settings.process.ultimate_exiting_timeout = None

    @kopf.on.login(registry=registry)
    async def log_in(**_: Any) -> kopf.AiohttpSession:
        return _session(kopf.ConnectionInfo(**await kube.credentials()), kube.tls_server_name)

    _feed(registry, kind, store)
    if kind.selector:
        settings.watching.label_selectors[kind.group, kind.version, kind.plural] = kind.selector
    tasks = await kopf.spawn_tasks(
        registry=registry,
        settings=settings,
        insights=insights,
        clusterwide=namespace is None,
        namespaces=[namespace] if namespace else [],
        standalone=True,
        # Unused without peering, but kopf's default needs our user to be in /etc/passwd.
        identity=cast(Any, "llmscaler"),
    )
    return list(tasks)


def _session(info: kopf.ConnectionInfo, server_name: str | None) -> kopf.AiohttpSession:
    """It trusts what our own client does."""

    async def naming_the_server(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        request.server_hostname = server_name
        return await send(request)

    context = info.as_ssl_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=context),
        headers=info.as_http_headers(),
        proxy=info.proxy_url,
        middlewares=[naming_the_server],
    )
    return kopf.AiohttpSession(server=info.server, aiohttp_session=session)


def _feed(registry: kopf.OperatorRegistry, kind: Kind, store: Store) -> None:
    @kopf.on.event(kind.group, kind.version, kind.plural, id=kind.plural, registry=registry)
    async def on_event(event: kopf.RawEvent, **_: Any) -> None:
        body = cast(Json, event["object"])
        if event["type"] == "DELETED":
            store.remove(body)
        else:
            store.put(body)
