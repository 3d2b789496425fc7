"""Gets requests out of a resize's way: vLLM aborts those on the ranks that it removes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from llmscaler.common.tasks import until
from llmscaler.engines.base import ResizeCapabilities
from llmscaler.sidecar.health.scraper import Scraper
from llmscaler.sidecar.proxy.queue import UNPINNED, RankPinning, RequestQueue
from llmscaler.sidecar.proxy.tracker import RequestTracker

# The requests that were still in the way when the time ran out.
Blocking = list[asyncio.Task[object]]


@dataclass(frozen=True)
class Quiescer:
    tracker: RequestTracker
    queue: RequestQueue
    seconds: float
    scraper: Scraper

    async def for_scale_up(
        self, capabilities: ResizeCapabilities, cancelled: Callable[[], bool]
    ) -> Blocking:
        if capabilities.serves_while_preparing:
            return []
        if not capabilities.keeps_requests:
            return await self._whole_engine(cancelled)
        self.queue.close()
        return []

    async def for_scale_down(
        self, capabilities: ResizeCapabilities, ranks: int, cancelled: Callable[[], bool]
    ) -> Blocking:
        if not (capabilities.rank_routing and capabilities.keeps_requests):
            return await self._whole_engine(cancelled)
        deadline = time.monotonic() + self.seconds

        def at_risk(*also: int) -> Blocking:
            requests = self.tracker.ranks_of.items()
            return [task for task, n in requests if n is None or n >= ranks or n in also]

        self.queue.pin(RankPinning(capabilities.rank_routing, ranks))
        await until(lambda: cancelled() or not at_risk(), self.seconds)
        # Requests that cannot be pinned are kept back only once they are the last in the way.
        self.queue.pin(RankPinning(capabilities.rank_routing, ranks, strict=True))
        await until(lambda: cancelled() or not at_risk(UNPINNED), deadline - time.monotonic())
        if not capabilities.serves_while_preparing:
            self.queue.close()
        return at_risk(UNPINNED)

    async def _whole_engine(self, cancelled: Callable[[], bool]) -> Blocking:
        """Here rather than by the engine's own drain, which can be neither undone nor timed out."""

        def is_empty() -> bool:
            # It can go on working after it has answered.
            return not self.tracker.in_flight and self.scraper.shows_no_background_work()

        self.queue.close()
        await until(lambda: cancelled() or is_empty(), self.seconds)
        return list(self.tracker.ranks_of)
