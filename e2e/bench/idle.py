"""How soon an idle pod is gone, its GPU confirmed, when only balancers call it."""

import asyncio

from e2e.bench.contenders import OURS, UNROUTE_SECONDS, Ours, Plain, arena
from e2e.bench.holdings import Holdings
from e2e.bench.leaving import when_idle
from e2e.bench.results import Figures

BALANCED, BARE = "behind a balancer", "bare pod"
GONE = "idle pod: seconds until pod gone"


async def measure() -> Figures:
    async with arena() as space:
        holdings = Holdings(space)
        contenders: dict[str, Ours | Plain] = {
            BALANCED: Ours(space, "balanced", {"balancer": {}}),
            OURS: Ours(space, "ours"),
            BARE: Plain(space, "bare"),
        }
        await asyncio.gather(*(each.start(1) for each in contenders.values()))
        await asyncio.sleep(UNROUTE_SECONDS)
        return {name: await when_idle([each], holdings) for name, each in contenders.items()}
