"""One bursty trace, replayed to two autoscalers and to a fleet that is fixed at the peak."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from math import inf

import aiohttp

from e2e.bench.clients import Arrival, Reply, ask, lost, open_loop, session
from e2e.bench.contenders import (
    ENGINE_DRAIN,
    OURS,
    SERVE,
    UNROUTE_SECONDS,
    Ours,
    Plain,
    arena,
    eager_hpa,
    sleep,
)
from e2e.bench.holdings import Holdings
from e2e.bench.results import Figures

HPA = "Deployment + HPA"
SEED = 1
# Seconds, and requests a second.
PHASES = ((4, 1), (18, 9), (26, 1), (14, 6), (23, 1))
SHORT_TOKENS, LONG_TOKENS, LONG_SHARE = 20, 120, 0.2
LIMIT = "--max-num-seqs=8"
PER_RANK, PEAK, WINDOW_SECONDS = 6, 4, 10
TARGET_SECONDS = 1
LATE = f"% with no first token in {TARGET_SECONDS} s"

Send = Callable[[int], Awaitable[Reply]]


def arrivals() -> Iterator[Arrival]:
    dice, start = random.Random(SEED), 0.0
    for seconds, rate in PHASES:
        moment = start
        while (moment := moment + dice.expovariate(rate)) < start + seconds:
            yield moment, LONG_TOKENS if dice.random() < LONG_SHARE else SHORT_TOKENS
        start += seconds


async def measure() -> Figures:
    policy = {
        "maxReplicas": PEAK,
        "targetConcurrency": PER_RANK,
        "stabilizationSeconds": WINDOW_SECONDS,
    }
    serve, hook = (*SERVE, *ENGINE_DRAIN, LIMIT), sleep(UNROUTE_SECONDS)
    async with arena() as space, session(keep_alive=False) as client:
        holdings = Holdings(space)
        ours, scaled, fixed, meter = await asyncio.gather(
            Ours(space, "ours", {"engine": {"args": [LIMIT]}, "autoscaling": policy}).start(1),
            Plain(space, "scaled", serve, hook).start(1),
            Plain(space, "fixed", serve, hook).start(PEAK),
            Ours(space, "meter", {"engine": {"args": ["--max-num-seqs=1"]}}).start(1),
        )
        await space.apply(eager_hpa("scaled", "meter", PEAK, PER_RANK, WINDOW_SECONDS))
        # So that the HPA's period falls anywhere against the bursts.
        await asyncio.sleep(random.uniform(1, 6))
        entries: dict[str, tuple[str, Send]] = {
            OURS: ("ours", partial(ask, client, ours)),
            HPA: ("scaled", partial(_metered, client, scaled, meter)),
            "fixed at the peak": ("fixed", partial(ask, client, fixed)),
        }
        began, length = time.monotonic(), sum(seconds for seconds, _ in PHASES)
        rounds = await asyncio.gather(*(open_loop(s, arrivals()) for _, s in entries.values()))
        await asyncio.sleep(began + length - time.monotonic())
        return {
            label: {
                "requests sent": len(replies),
                "requests lost": lost(replies),
                "GPU-seconds": holdings.gpu_seconds(name, began, began + length),
                LATE: 100 * sum(map(_is_late, replies)) / len(replies),
            }
            for (label, (name, _)), replies in zip(entries.items(), rounds, strict=True)
        }


async def _metered(client: aiohttp.ClientSession, url: str, meter: str, tokens: int) -> Reply:
    """A plain Deployment has no metric here, so a twin of each request stays open on the meter."""
    twin = asyncio.create_task(ask(client, meter, 1200))
    try:
        return await ask(client, url, tokens)
    finally:
        twin.cancel()
        await asyncio.wait([twin])


def _is_late(reply: Reply) -> bool:
    return (reply.first_token or inf) - reply.sent > TARGET_SECONDS
