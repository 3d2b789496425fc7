"""A work queue: one run at a time for each key, and a burst of changes is one more run."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from prometheus_client import Counter, Histogram

from llmscaler.kube.store import Key

log = logging.getLogger(__name__)

WORKERS = 16
RETRY_CRASH_SECONDS = 5.0
# A run that takes longer is waiting for something, and goes on without its worker.
SLOW_SECONDS = 0.5

DURATIONS = Histogram("llmscaler_reconcile_seconds", "Time taken by a reconcile.", registry=None)
CRASHES = Counter("llmscaler_reconcile_errors", "Reconciles that crashed.", registry=None)

Work = Callable[[Key], Awaitable[float | None]]


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._running: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}

    def add(self, key: Key) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._running:
                self._ready.put_nowait(key)

    async def run(self, work: Work) -> None:
        """`work` returns after how many seconds to run again, if nothing else asks for it."""
        async with asyncio.TaskGroup() as group:
            for _ in range(WORKERS):
                group.create_task(self._worker(group, work))

    async def _worker(self, group: asyncio.TaskGroup, work: Work) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._running.add(key)
            # Or a few resources with a hanging webhook or sidecar would occupy every worker.
            await asyncio.wait([group.create_task(self._run_once(key, work))], timeout=SLOW_SECONDS)

    async def _run_once(self, key: Key, work: Work) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        try:
            with DURATIONS.time(), CRASHES.count_exceptions():
                delay = await work(key)
        except Exception:
            # One broken resource must not stop the others.
            log.exception("%s/%s: the reconcile crashed", *key)
            delay = RETRY_CRASH_SECONDS
        self._running.discard(key)
        if key in self._wanted:
            self._ready.put_nowait(key)
        elif delay is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
