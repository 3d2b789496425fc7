"""Gets requests out of a resize's way: vLLM aborts those on the ranks that it removes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from llmscaler.common.tasks import until
from llmscaler.engines.base import Manner
from llmscaler.sidecar.traffic import Traffic
from llmscaler.sidecar.valve import UNSTEERABLE, Narrowing, Valve

# The requests that were still in the way when the time ran out.
InTheWay = list[asyncio.Task[object]]


@dataclass(frozen=True)
class Emptying:
    traffic: Traffic
    valve: Valve
    seconds: float
    # It can go on working after it has answered.
    engine_is_idle: Callable[[], bool]

    async def for_growth(self, manner: Manner, taken_back: Callable[[], bool]) -> InTheWay:
        if manner.serves_while_preparing:
            return []
        if not manner.keeps_requests:
            return await self._whole_engine(taken_back)
        self.valve.shut()
        return []

    async def for_shrink(
        self, manner: Manner, ranks: int, taken_back: Callable[[], bool]
    ) -> InTheWay:
        if not (manner.steering and manner.keeps_requests):
            return await self._whole_engine(taken_back)
        deadline = time.monotonic() + self.seconds

        def at_risk(*also: int) -> InTheWay:
            requests = self.traffic.ranks_of.items()
            return [task for task, n in requests if n is None or n >= ranks or n in also]

        self.valve.narrow(Narrowing(manner.steering, ranks))
        await until(lambda: taken_back() or not at_risk(), self.seconds)
        # Requests that cannot be steered are kept back only once they are the last in the way.
        self.valve.narrow(Narrowing(manner.steering, ranks, strict=True))
        await until(lambda: taken_back() or not at_risk(UNSTEERABLE), deadline - time.monotonic())
        if not manner.serves_while_preparing:
            self.valve.shut()
        return at_risk(UNSTEERABLE)

    async def _whole_engine(self, taken_back: Callable[[], bool]) -> InTheWay:
        """Here rather than by the engine's own drain, which can be neither undone nor timed out."""

        def is_empty() -> bool:
            return not self.traffic.in_flight and self.engine_is_idle()

        self.valve.shut()
        await until(lambda: taken_back() or is_empty(), self.seconds)
        return list(self.traffic.ranks_of)
