"""One bursty trace, replayed to two autoscalers and to a fleet that is fixed at the peak."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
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
from e2e.harness.objects import simulating
from e2e.sim.settings import Settings
from llmscaler.api.base import Json
from llmscaler.api.spec import Spec
from llmscaler.api.traffic import Target
from llmscaler.simulator import replay
from llmscaler.simulator.autoscaler import Autoscaler
from llmscaler.simulator.cluster import Cluster
from llmscaler.simulator.engine import Profile

HPA, SIMULATED = "Deployment + HPA", "llmscaler simulate"
SEED = 1
# Seconds, and requests a second.
PHASES = ((12, 1), (54, 9), (78, 1), (42, 6), (69, 1))
SHORT_TOKENS, LONG_TOKENS, LONG_SHARE = 20, 120, 0.2
SLOTS, LOAD_SECONDS = 8, 30
LIMIT = f"--max-num-seqs={SLOTS}"
PER_RANK, PEAK, WINDOW_SECONDS = 6, 4, 30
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


def simulated(spec: Json, start_seconds: float) -> dict[str, float]:
    """The same trace and spec, with no cluster."""
    whole, length = Spec.model_validate({"model": "sim", **spec}), sum(s for s, _ in PHASES)
    profile = Profile(Settings().step_seconds, 0, 0, 0, 0, max_requests=SLOTS)
    cluster = Cluster(profile, whole.balancer, start_seconds, SEED)
    trace = [replay.Arrival(second, 1, tokens) for second, tokens in arrivals()]
    scaler, target = (
        Autoscaler(whole, datetime.now(UTC)),
        Target(first_token_seconds=TARGET_SECONDS),
    )
    result = replay.replay(trace, cluster, 1, scaler, target)
    return {"GPU-seconds": sum(result.held[:length]), LATE: 100 * (1 - result.attainment)}


async def measure() -> Figures:
    policy = {
        "maxReplicas": PEAK,
        "latency": {"firstTokenSeconds": TARGET_SECONDS},
        "targetConcurrency": PER_RANK,
        "stabilizationSeconds": WINDOW_SECONDS,
    }
    slow = simulating(load_seconds=LOAD_SECONDS)
    spec = {"engine": {"args": [LIMIT], **slow}, "autoscaling": policy, "balancer": {}}
    serve, hook = (*SERVE, *ENGINE_DRAIN, LIMIT), sleep(UNROUTE_SECONDS)
    async with arena() as space, session(keep_alive=False) as client:
        holdings = Holdings(space)
        ours, scaled, fixed, meter = await asyncio.gather(
            Ours(space, "ours", spec).start(1),
            Plain(space, "scaled", serve, hook, env=slow["env"]).start(1),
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
        start_seconds = space.deployments["ours"]["status"]["startSeconds"]
        return {
            label: {
                "requests sent": len(replies),
                "requests lost": lost(replies),
                "GPU-seconds": holdings.gpu_seconds(name, began, began + length),
                LATE: 100 * sum(map(_is_late, replies)) / len(replies),
            }
            for (label, (name, _)), replies in zip(entries.items(), rounds, strict=True)
        } | {SIMULATED: simulated(spec, start_seconds)}


async def _metered(client: aiohttp.ClientSession, url: str, meter: str, tokens: int) -> Reply:
    """A plain Deployment has no metric here, so a twin of each request stays open on the meter."""
    twin = asyncio.create_task(ask(client, meter, 3600))
    try:
        return await ask(client, url, tokens)
    finally:
        twin.cancel()
        await asyncio.wait([twin])


def _is_late(reply: Reply) -> bool:
    return (reply.first_token or inf) - reply.sent > TARGET_SECONDS
