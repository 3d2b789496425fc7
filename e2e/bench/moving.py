"""What long replies cost a scale-down and a resize, and what a move costs a reply."""

import asyncio
import time
from collections import defaultdict
from pathlib import Path

from e2e.bench.contenders import OURS, UNROUTE_SECONDS, Ours, Plain, arena
from e2e.bench.holdings import Holdings
from e2e.bench.results import Figures
from e2e.harness import faults
from e2e.harness.load import Reply, complete_once, load
from e2e.harness.namespace import Namespace
from e2e.harness.objects import ELASTIC, on_node, over_both_nodes, simulating
from e2e.scenarios.steps import busiest

MOVE_AFTER_SECONDS, PREFILL_SECONDS, COMMIT_SECONDS = 10, 0.5, 1.0
# Of 70 s and of 15 s.
LONG_TOKENS, SHORT_TOKENS = 1400, 300
STREAMS = 12
ALONE, HOOK = "no balancer", "poll metrics"
FREED, LOST = "seconds from a scale-down until the GPU is free", "replies lost"
RESIZE = "longest wait in a resize, seconds"
GAPS = {cause: f"longest gap, {cause}, seconds" for cause in ("drain", "kill", "lost node")}
ENGINE = simulating(prefill_seconds=PREFILL_SECONDS, commit_seconds=COMMIT_SECONDS)

Streams = list[asyncio.Task[Reply]]


async def measure() -> Figures:
    figures: Figures = defaultdict(lambda: defaultdict(float))
    for part in (_scale_down, _deaths, _resize):
        async with arena() as space:
            await part(space, figures)
    return {name: dict(values) for name, values in figures.items()}


def _streams(url: str, tokens: int) -> Streams:
    return [asyncio.create_task(complete_once(url, tokens, prompt=str(n))) for n in range(STREAMS)]


async def _longest_gap(streams: Streams, figures: dict[str, float]) -> float:
    replies = await asyncio.gather(*streams)
    figures[LOST] += sum(reply.fault is not None for reply in replies)
    return max(reply.longest_gap for reply in replies)


async def _scale_down(space: Namespace, figures: Figures) -> None:
    script = Path(__file__).with_name("poll_metrics.py").read_text()
    poll = {"exec": {"command": ["python3", "-c", script, str(UNROUTE_SECONDS)]}}
    moving = {"balancer": {}, "drain": {"moveAfterSeconds": MOVE_AFTER_SECONDS}}
    contenders: dict[str, Ours | Plain] = {
        OURS: Ours(space, "ours", {"engine": ENGINE, **moving}),
        ALONE: Ours(space, "alone", {"engine": ENGINE}),
        HOOK: Plain(space, "hook", pre_stop=poll, grace_seconds=300, env=ENGINE["env"]),
    }
    holdings = Holdings(space)

    async def shrink(name: str, url: str) -> None:
        await asyncio.sleep(UNROUTE_SECONDS)
        streams = _streams(url, LONG_TOKENS)
        await asyncio.sleep(5)
        asked = time.monotonic()
        await contenders[name].scale(1)
        figures[name][FREED] = (
            await holdings.next_to_end(contenders[name].name, asked)
        ).ended - asked
        figures[name][GAPS["drain"]] = await _longest_gap(streams, figures[name])

    urls = await asyncio.gather(*(each.start(2) for each in contenders.values()))
    await asyncio.gather(*map(shrink, contenders, urls))


async def _deaths(space: Namespace, figures: Figures) -> None:
    nodes = await space.kubectl("get", "nodes", "--output=jsonpath={.items[*].metadata.name}")
    first, second, *_ = nodes.split()
    placed = {"balancer": {"podTemplate": on_node(first)}, "podTemplate": over_both_nodes("ours")}
    url = await Ours(space, "ours", {"engine": ENGINE, **placed}).start(2)
    streams = _streams(url, SHORT_TOKENS)
    victim = await busiest(space, STREAMS, "ours")
    await asyncio.sleep(3)
    await faults.kill_container(space.all_pods[victim], "engine")
    figures[OURS][GAPS["kill"]] = await _longest_gap(streams, figures[OURS])
    await space.settled("ours", 2)
    streams = _streams(url, SHORT_TOKENS)
    await asyncio.sleep(3)
    async with faults.node_lost(second):
        figures[OURS][GAPS["lost node"]] = await _longest_gap(streams, figures[OURS])


async def _resize(space: Namespace, figures: Figures) -> None:
    spec = {"engine": ENGINE, "elastic": ELASTIC | {"ranksPerPod": 4}}
    contenders = {
        OURS: Ours(space, "ours", spec | {"balancer": {}}),
        ALONE: Ours(space, "alone", spec),
    }

    async def grow(name: str, url: str) -> None:
        streams = _streams(url, LONG_TOKENS)
        async with load(url, clients=2, tokens=(2,), streamed=1) as short:
            await asyncio.sleep(3)
            await contenders[name].resize(4)
        figures[name][LOST] += len(short.faults)
        figures[name][RESIZE] = max(short.longest_wait, await _longest_gap(streams, figures[name]))

    urls = await asyncio.gather(*(each.start(2) for each in contenders.values()))
    await asyncio.gather(*map(grow, contenders, urls))
