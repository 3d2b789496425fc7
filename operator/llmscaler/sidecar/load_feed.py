"""The stream of load reports that balancers follow."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress

from llmscaler.api.load import HEARTBEAT_SECONDS, LoadReport

# Changes that come together are told together, and after the request that made them has gone on.
GATHER_SECONDS = 0.01
# For what changes with no request.
LOOK_SECONDS = 0.1


class LoadFeed:
    def __init__(self, read: Callable[[], LoadReport]) -> None:
        self._read = read
        self._followers: set[asyncio.Event] = set()

    def note_change(self) -> None:
        for follower in self._followers:
            follower.set()

    async def reports(self) -> AsyncGenerator[LoadReport]:
        self._followers.add(changed := asyncio.Event())
        sent, sent_at = None, 0.0
        try:
            while True:
                changed.clear()
                report = self._read()
                if report != sent or time.monotonic() - sent_at >= HEARTBEAT_SECONDS:
                    sent, sent_at = report, time.monotonic()
                    yield report
                await asyncio.sleep(GATHER_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_SECONDS):
                        await changed.wait()
        finally:
            self._followers.remove(changed)
