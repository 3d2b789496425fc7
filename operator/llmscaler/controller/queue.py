"""A work queue: one run at a time for each key, and a burst of changes is one more run."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from llmscaler.kube.store import Key

log = logging.getLogger(__name__)

WORKERS = 16
RETRY_CRASH_SECONDS = 5.0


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

    async def run(self, work: Callable[[Key], Awaitable[float | None]]) -> None:
        """`work` returns after how many seconds to run again, if nothing else asks for it."""
        async with asyncio.TaskGroup() as group:
            for _ in range(WORKERS):
                group.create_task(self._worker(work))

    async def _worker(self, work: Callable[[Key], Awaitable[float | None]]) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._running.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            try:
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
            # A reconcile that writes nothing never yields, and a long queue would starve the Lease.
            await asyncio.sleep(0)
