"""Sizes change all the time, under load, while the control plane fails in turn."""

import asyncio
import json
import os
import random
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from itertools import cycle

import pytest

from e2e.harness.kubectl import KubectlError, kubectl
from e2e.harness.load import load
from e2e.harness.objects import ELASTIC, node_tool, release
from e2e.scenarios.nodes import NODE_1, NODE_2
from e2e.scenarios.steps import serving
from e2e.soak import mishaps

MINUTES = float(os.environ.get("SOAK_MINUTES", "20"))
SEED = int(os.environ.get("SOAK_SEED", "1"))
# By name: the sizes that it moves between, and its spec.
DEPLOYMENTS = {
    "replicated": ((1, 2, 3), {}),
    "elastic": ((2, 3, 4), {"elastic": ELASTIC}),
    "one-pod": ((2, 3, 4), {"elastic": {**ELASTIC, "ranksPerPod": 4}, "engine": release("0.31.0")}),
}


async def keep_scaling(space, name, dice, ends_at, counts):
    size = space.size(name)
    while time.monotonic() < ends_at:
        wanted = dice.choice([each for each in DEPLOYMENTS[name][0] if each != size])
        with suppress(KubectlError):
            await space.scale(name, wanted)
            size = wanted
            counts["scale events"] += 1
            await space.until(lambda wanted=wanted: space.size(name) == wanted)
            # One in four is overtaken by the next.
            if dice.random() < 0.75:
                await space.settled(name, size, seconds=240)
                counts["scale events that were seen through"] += 1
        await asyncio.sleep(dice.uniform(0.5, 5))


async def keep_breaking(space, dice, ends_at, counts, tallies):
    for mishap in cycle(mishaps.ALL):
        await asyncio.sleep(dice.uniform(15, 35))
        if time.monotonic() >= ends_at:
            return
        sent, lost = sum(t.sent for t in tallies), [t.faults[-1:] for t in tallies if t.faults]
        so_far = f"{counts['scale events']} scale events, {sent} requests, lost: {lost}"
        print(f"{time.monotonic():.0f} {mishap.__name__}, after {so_far}", flush=True)
        await mishap(space, dice)
        counts[mishap.__name__.replace("_", " ")] += 1


@pytest.mark.alone
@pytest.mark.timeout(60 * MINUTES + 900)
async def test_chaos_loses_nothing_and_leaves_nothing_behind(space, figure):
    urls = await asyncio.gather(
        *(serving(space, 2, name, **spec) for name, (_, spec) in DEPLOYMENTS.items()),
        serving(space, 2, mishaps.ON_CPU, gpu={"perRank": 0}),
    )
    counts, ends_at = Counter(), time.monotonic() + 60 * MINUTES
    async with AsyncExitStack() as stack:
        tallies = [
            await stack.enter_async_context(
                load(url, 5, (4, 8, 12, 40), seconds=60 * MINUTES + 600)
            )
            for url in urls
        ]
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(keep_breaking(space, random.Random(SEED), ends_at, counts, tallies))
            for name in DEPLOYMENTS:
                dice = random.Random(f"{SEED} {name}")
                tasks.create_task(keep_scaling(space, name, dice, ends_at, counts))
        for name in (*DEPLOYMENTS, mishaps.ON_CPU):
            await space.settled(name, space.size(name), seconds=240)

    counts["requests"] = sum(tally.sent for tally in tallies)
    for reason in ("GPUReleased", "GPUUnverified", "RankGPUReleased", "RankGPUUnverified"):
        counts[reason] = len(space.events(reason))
    for what, count in counts.items():
        figure(what, count)
    lost = [
        f"{reply.ended:.0f} {name}: {reply.fault}"
        for name, tally in zip((*DEPLOYMENTS, mishaps.ON_CPU), tallies, strict=True)
        for reply in tally.replies
        if reply.fault
    ]
    assert lost == [], counts
    for reason in ("GPULeaked", "RankGPULeaked", "RequestsCut"):
        assert space.events(reason) == []
    assert not any(status.get("recentFailures") for status in space.statuses)
    await assert_nothing_is_left(space)
    assert counts["scale events"] >= 5 * MINUTES
    assert counts["requests"] >= 1000 * MINUTES


async def assert_nothing_is_left(space):
    await space.kubectl("delete", "llm", "--all")
    await space.until(lambda: not space.all_pods, "every pod to go")
    kinds = "services,poddisruptionbudgets,secrets,networkpolicies,controllerrevisions"
    async with asyncio.timeout(60):
        while await space.kubectl("get", kinds, "--output=name"):
            await asyncio.sleep(1)
    nodes = json.loads(await kubectl("get", "nodes", "--output=json"))["items"]
    assert [node["spec"].get("taints") for node in nodes] == [None, None]
    assert await gpus_in_use(space) == []


async def gpus_in_use(space):
    """By the simulated devices themselves, not by any verdict."""
    script = (
        "from e2e.sim.gpu import memory as m\n"
        "for d in (m.state_dir() / 'devices').iterdir(): print(m.used_mib(d.name) - m.IDLE_MIB)"
    )
    command = ("env", "PYTHONPATH=/opt/sim", "python3", "-c", script)
    await space.apply(*(node_tool(node, node, *command) for node in (NODE_1, NODE_2)))
    await space.until(
        lambda: [pod["status"]["phase"] for pod in space.all_pods.values()] == ["Succeeded"] * 2
    )
    readings = [mib for n in (NODE_1, NODE_2) for mib in (await space.kubectl("logs", n)).split()]
    assert len(readings) == 32
    return [mib for mib in readings if mib != "0"]
