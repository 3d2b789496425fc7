"""Keeps an engine's LoRA adapters in step with the intent, each apart from the others."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx

from llmscaler.common.tasks import in_background, until
from llmscaler.engines.base import UNREADABLE, EngineError, HasAdapters
from llmscaler.sidecar.proxy.tracker import RequestTracker

log = logging.getLogger(__name__)

LOAD_SECONDS = 300
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 2, 60
# Before an engine serves without one.
FIRST_ATTEMPTS = 3
_FAILURES = (EngineError, httpx.HTTPError, TimeoutError, *UNREADABLE)


class Adapters:
    def __init__(
        self,
        engine: HasAdapters,
        client: httpx.AsyncClient,
        tracker: RequestTracker,
        path: Path,
        drain_seconds: Callable[[], float],
    ) -> None:
        self.loaded: dict[str, str] = {}
        self.problems: dict[str, str] = {}
        self._engine = engine
        self._client = client
        self._tracker = tracker
        self._path = path
        self._drain_seconds = drain_seconds
        # None until the operator has said. `_ours` are those that we may have loaded.
        self._wanted: dict[str, str] | None = None
        self._ours: set[str] = set()
        self._changed = asyncio.Event()
        with suppress(FileNotFoundError):
            self._wanted, ours = json.loads(path.read_bytes())
            self._ours = set(ours)

    def want(self, adapters: dict[str, str] | None) -> None:
        if adapters is None or adapters == self._wanted:
            return
        self._wanted, self._ours = adapters, {*adapters, *self._ours}
        draft = self._path.with_suffix(".new")
        draft.write_text(json.dumps([adapters, sorted(self._ours)]))
        draft.replace(self._path)
        self._changed.set()

    @asynccontextmanager
    async def in_step(self) -> AsyncIterator[None]:
        """For one life of the engine. It is entered once each adapter is loaded or has failed."""
        with suppress(*_FAILURES):
            listed = await self._engine.adapters(self._client)
            self.loaded = {name: each for name, each in listed.items() if name in self._ours}
        try:
            async with in_background(self._follow()):
                await until(self._has_tried_all)
                yield
        finally:
            self.loaded, self.problems = {}, {}

    def _has_tried_all(self) -> bool:
        return self._wanted is not None and all(
            self.loaded.get(name) == source or name in self.problems
            for name, source in self._wanted.items()
        )

    async def _follow(self) -> None:
        settling: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._changed.clear()
                settling = {name: task for name, task in settling.items() if not task.done()}
                for name in self._ours - settling.keys():
                    settling[name] = tasks.create_task(self._settle(name))
                await self._changed.wait()

    def _source_of(self, name: str) -> str | None:
        return (self._wanted or {}).get(name)

    async def _settle(self, name: str) -> None:
        while (source := self._source_of(name)) != self.loaded.get(name):
            await self._change(name, source)
            self.problems.pop(name, None)

    async def _change(self, name: str, source: str | None) -> None:
        """Tries until it is done, or no longer wanted."""
        attempts, began = 0, time.monotonic()
        while self._source_of(name) == source:
            try:
                await (self._load(name, source) if source else self._unload(name))
                return
            except _FAILURES as error:
                attempts, cause = attempts + 1, str(error) or f"no answer in {LOAD_SECONDS} s"
            log.warning("adapter %s: %s", name, cause)
            if attempts >= FIRST_ATTEMPTS or time.monotonic() - began >= LOAD_SECONDS:
                self.problems[name] = cause
            pause = min(FIRST_RETRY_SECONDS * 2 ** min(attempts - 1, 8), LONGEST_RETRY_SECONDS)
            await until(lambda: self._source_of(name) != source, pause)

    async def _load(self, name: str, source: str) -> None:
        async with asyncio.timeout(LOAD_SECONDS):
            await self._engine.load_adapter(self._client, name, source)
        self.loaded[name] = source

    async def _unload(self, name: str) -> None:
        # Bodies are not read here, so any open request may be for it.
        were_open = set(self._tracker.bodies)
        await until(lambda: were_open.isdisjoint(self._tracker.bodies), self._drain_seconds())
        if self._source_of(name) is None:
            await self._engine.unload_adapter(self._client, name)
            del self.loaded[name]
