"""The engine's /metrics as an InferencePool needs it.

Its endpoint picker asks 20 times a second, and reads only the first series of a gauge.
"""

import asyncio
import math
import re
import time
from collections.abc import Callable
from http import HTTPStatus

import httpx

from llmscaler.engines.base import Engine, Gauges, PoolGauges
from llmscaler.sidecar.http.messages import HttpError
from llmscaler.sidecar.proxy.tracker import RequestTracker

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# For how long a page is used again, with requests in the engine and without.
BUSY_SECONDS, IDLE_SECONDS = 0.2, 1.0
# A picker takes a slow answer for a full pod, so a page of this age is better than a wait.
PATIENCE_SECONDS, STALE_SECONDS = 0.1, 2.0
TIMEOUT_SECONDS = 5.0


def without_an_engine(names: PoolGauges, queued: int) -> bytes:
    values = zip(names, (queued, 0, 0), strict=True)
    return "".join(f"# TYPE {name} gauge\n{name} {value}\n" for name, value in values).encode()


class MetricsPage:
    def __init__(
        self,
        engine: Engine,
        client: httpx.AsyncClient,
        tracker: RequestTracker,
        ranks: Callable[[], int | None],
    ) -> None:
        assert engine.pool_gauges
        self._names = engine.pool_gauges
        self._engine = engine
        self._client = client
        self._tracker = tracker
        self._ranks = ranks
        # Text, with a gauge's name and its series between each two.
        self._parts: list[bytes | tuple[str, bytes]] = []
        self._gauges = Gauges()
        self._asked_at = self._read_at = -math.inf
        self._failure: str | None = None
        self._reading: asyncio.Task[None] | None = None

    async def read(self) -> bytes:
        tracker, now = self._tracker, time.monotonic()
        is_busy = tracker.in_flight or tracker.last_forwarded > self._asked_at - IDLE_SECONDS
        is_due = now - self._asked_at >= (BUSY_SECONDS if is_busy else IDLE_SECONDS)
        if is_due and not self._reading:
            self._asked_at, self._reading = now, asyncio.create_task(self._refresh())
        if self._reading:
            is_usable = now - self._read_at < STALE_SECONDS
            await asyncio.wait([self._reading], timeout=PATIENCE_SECONDS if is_usable else None)
        if self._failure:
            raise HttpError(HTTPStatus.BAD_GATEWAY, self._failure)
        return self._render()

    async def _refresh(self) -> None:
        try:
            response = await self._client.get("/metrics", timeout=TIMEOUT_SECONDS)
            # The load stands still while it commits a resize.
            if not self._engine.turned_away_by_resize(response.content):
                self._keep(response.raise_for_status().text)
            self._failure, self._read_at = None, time.monotonic()
        except httpx.HTTPError as error:
            self._failure = f"the engine gave no metrics: {type(error).__name__}"
        finally:
            self._reading = None

    def _keep(self, page: str) -> None:
        self._gauges, self._parts = self._engine.gauges(page, self._ranks()), []
        names, seen = "|".join(self._names), set[str]()
        rest, *pieces = re.split(rf"(?m)^({names})((?:\{{.*\}})?) .*\n?", page)
        self._parts.append(rest.encode())
        for name, labels, rest in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
            self._parts += [(name, (name + labels).encode())] * (name not in seen)
            self._parts.append(rest.encode())
            seen.add(name)

    def _render(self) -> bytes:
        gauges, queued = self._gauges, self._tracker.load.queued
        if not self._parts:
            return without_an_engine(self._names, queued)
        waiting = None if gauges.waiting is None else gauges.waiting + queued
        values = dict(zip(self._names, (waiting, gauges.running, gauges.kv_cache), strict=True))

        def line(name: str, series: bytes) -> bytes:
            value = values[name]
            return b"" if value is None else b"%b %r\n" % (series, float(value))

        return b"".join(part if isinstance(part, bytes) else line(*part) for part in self._parts)
