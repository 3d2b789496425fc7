"""kopf runs the process and the watches. Its handlers only feed the cache.

Its indexes, timers and peering are not used: indexes start in quadratic time and keep deleted
objects, timers add a finalizer, and peering is not a lock.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, cast

import kopf

from llmscaler.api.base import Json
from llmscaler.controller.cache import Cache
from llmscaler.kube.kinds import Kind
from llmscaler.kube.store import Store


async def run_beside(cache: Cache, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Feed the cache while `work` runs. SIGTERM, or the end of either, ends both."""
    stop = asyncio.Event()
    working = asyncio.create_task(work())
    working.add_done_callback(lambda _: stop.set())
    registry = kopf.OperatorRegistry()

    @kopf.on.cleanup(registry=registry)
    async def finish_work(**_: Any) -> None:
        working.cancel()
        await asyncio.wait([working])

    await _watch(registry, cache, stop)
    if not working.cancelled():
        working.result()


async def _watch(registry: kopf.OperatorRegistry, cache: Cache, stop: asyncio.Event) -> None:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.watching.connect_timeout = 10
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    kopf.on.login(registry=registry)(kopf.login_via_client)
    for kind, store in cache.stores.items():
        _feed(registry, kind, store)
        if kind.selector:
            settings.watching.label_selectors[kind.group, kind.version, kind.plural] = kind.selector
    await kopf.operator(
        registry=registry,
        settings=settings,
        clusterwide=True,
        standalone=True,
        # Unused without peering, but kopf's default needs our user to be in /etc/passwd.
        identity=cast(Any, "llmscaler"),
        stop_flag=stop,
    )


def _feed(registry: kopf.OperatorRegistry, kind: Kind, store: Store) -> None:
    @kopf.on.event(kind.group, kind.version, kind.plural, id=kind.plural, registry=registry)
    async def on_event(event: kopf.RawEvent, **_: Any) -> None:
        body = cast(Json, event["object"])
        if event["type"] == "DELETED":
            store.remove(body)
        else:
            store.put(body)
