"""Knows whether the engine works. Only a real inference proves that; /health does not."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from datetime import UTC, datetime
from http import HTTPStatus

import httpx

from llmscaler.api.base import Json
from llmscaler.api.spec import Probe
from llmscaler.engines.base import Engine, EngineError, ProbeRefusedError
from llmscaler.engines.probe import probe

log = logging.getLogger(__name__)

CONNECT_RETRY_SECONDS = 0.25
PROBE_RETRY_SECONDS = 2.0
WATCH_SECONDS = 0.5
NEW_PROBE_ATTEMPTS = 3
# How long an engine that has started may refuse the probe before that counts as lasting.
REFUSAL_SECONDS = 20
# With these, a server says that it is still loading.
_NOT_YET = (408, 425, 429, 502, 503, 504)


class ProbeTimeoutError(EngineError):
    """The engine is dead, or its queue is long."""


def is_overload(error: EngineError) -> bool:
    return isinstance(error, ProbeRefusedError) and error.status == HTTPStatus.TOO_MANY_REQUESTS


class EngineHealth:
    def __init__(self, engine: Engine, client: httpx.AsyncClient, kind: Probe) -> None:
        self.port_is_open = False
        self.serving = False
        self.problem: str | None = None
        self.kind: Probe = kind
        self.models: list[Json] | None = None
        # How long the first successful probe took: a measure of how slow this engine is.
        self.first_probe_seconds = 0.0
        self.new_probe_problem: str | None = None
        self.serving_since: datetime | None = None
        # What else an engine needs once its probe has passed, for as long as it runs.
        self.prepared: Callable[[], AbstractAsyncContextManager[None]] = nullcontext
        self.on_wrong_key: Callable[[], None] = lambda: None
        self._engine = engine
        self._client = client
        self._wanted = kind
        self._probe_changed = asyncio.Event()

    async def run(self) -> None:
        while True:
            await self._until_it_works()
            self.problem = self.new_probe_problem = None
            async with self.prepared():
                log.info("the engine serves")
                self.serving, self.serving_since = True, datetime.now(UTC)
                while await self.listens():
                    await asyncio.sleep(WATCH_SECONDS)
            log.info("the engine has closed its port")
            self.serving, self.problem = False, "the engine has closed its port"

    def want(self, kind: Probe) -> None:
        if kind != self._wanted:
            self._wanted, self.new_probe_problem = kind, None
            self._probe_changed.set()

    async def try_new_probes(self) -> None:
        """One that cannot pass would have every engine taken for dead."""
        while await self._probe_changed.wait():
            self._probe_changed.clear()
            failures = 0
            while (kind := self._wanted) != self.kind:
                try:
                    await self.check(kind)
                except EngineError as error:
                    failures = failures + 1 if self.serving else 0
                    if failures >= NEW_PROBE_ATTEMPTS and kind == self._wanted:
                        self.new_probe_problem = str(error)
                    await asyncio.sleep(PROBE_RETRY_SECONDS * min(1 + failures, 10))
                else:
                    self.kind, self.new_probe_problem = kind, None

    async def check(self, kind: Probe | None = None, rank: str | None = None) -> None:
        kind = kind or self.kind
        try:
            self.models = await probe(self._client, kind, self._engine, rank)
        except httpx.TimeoutException as error:
            raise ProbeTimeoutError(f"the {kind} probe timed out") from error
        except httpx.HTTPError as error:
            raise EngineError(f"the {kind} probe got no answer: {error!r}") from error

    async def _until_it_works(self) -> None:
        refused_since = None
        while True:
            while not await self.listens():
                refused_since = self.new_probe_problem = None
                await asyncio.sleep(CONNECT_RETRY_SECONDS)
            began = time.monotonic()
            try:
                await self.check()
            except EngineError as error:
                self.problem = str(error)
                status = error.status if isinstance(error, ProbeRefusedError) else None
                if status == HTTPStatus.UNAUTHORIZED:
                    self.on_wrong_key()
                refused_since = None if status in (None, *_NOT_YET) else refused_since or began
                if refused_since and began - refused_since >= REFUSAL_SECONDS:
                    self.new_probe_problem = str(error)
                await asyncio.sleep(PROBE_RETRY_SECONDS)
            else:
                self.first_probe_seconds = time.monotonic() - began
                return

    async def listens(self) -> bool:
        """A bare connection: it leaves no line in the engine's log, and passes a resize."""
        url = self._client.base_url
        try:
            _, writer = await asyncio.open_connection(url.host, url.port)
        except ConnectionRefusedError:
            self.port_is_open = False
            return False
        except OSError:
            # Our own want of descriptors or ports says nothing of the engine.
            return self.serving
        writer.close()
        self.port_is_open = True
        return True
