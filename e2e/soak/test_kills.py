"""Behind a balancer, engines die in every way that they can, and no request is lost."""

import asyncio
import random
import secrets
from collections import Counter

import pytest

from e2e.harness import faults
from e2e.harness.kubectl import KubectlError
from e2e.harness.load import load
from e2e.harness.objects import on_node, over_both_nodes, simulating
from e2e.scenarios.nodes import NODE_1, NODE_2
from e2e.scenarios.steps import moves_of, ready_pods, serving

pytestmark = [pytest.mark.alone, pytest.mark.timeout(3000)]

KILLS, REQUESTS, ENGINES, CLIENTS = 100, 20_000, 5, 40
# The kubelet backs off from a container that has been restarted, so a pod is struck twice at most.
BLOWS = ("engine", "sidecar", "forced deletion")
MAX_SECONDS = 2400


async def test_a_hundred_kills_and_a_lost_node_lose_no_request(space, figure):
    dice = random.Random(seed := secrets.randbelow(10**9))
    figure("seed", seed)
    url = await serving(
        space,
        ENGINES,
        balancer={"podTemplate": on_node(NODE_1)},
        podTemplate=over_both_nodes("llm"),
        engine=simulating(step_seconds=0.1),
    )
    struck, blows = Counter(), Counter()

    async def strike():
        await space.until(lambda: len(ready_pods(space)) >= ENGINES - 1, seconds=400)
        pod = dice.choice(sorted(ready_pods(space)))
        blow = BLOWS[-1] if struck[pod] >= 2 else dice.choice(BLOWS[:-1])
        if blow == BLOWS[-1]:
            await space.kubectl("delete", "pod", pod, "--force", "--grace-period=0", "--wait=false")
        else:
            await faults.kill_container(space.all_pods[pod], blow)
        struck[pod] += 1
        blows[blow] += 1
        await asyncio.sleep(dice.uniform(2, 4))

    async with load(url, CLIENTS, (4, 8, 12, 40), streamed=0.8, seconds=MAX_SECONDS) as tally:
        while blows["engine"] + blows["sidecar"] < KILLS:
            try:
                await strike()
            except KubectlError:
                # Its container had just ended by itself.
                await asyncio.sleep(1)
        await space.settled("llm", ENGINES, 400)
        assert any(pod["spec"]["nodeName"] == NODE_2 for pod in space.pods("llm").values())
        async with faults.node_lost(NODE_2):
            await asyncio.sleep(70)
        await space.until(lambda: tally.sent >= REQUESTS, "enough requests", MAX_SECONDS)
    moves = await moves_of(space)
    for name, count in (blows | {" ".join(key): count for key, count in moves.items()}).items():
        figure(name, count)
    figure("requests", tally.sent)
    figure("longest wait for a token, in seconds", tally.longest_wait)
    assert tally.faults == []
    assert min(moves["crash", "continued"], 100 * moves["lost", "continued"]) >= KILLS
    await space.settled("llm", ENGINES, 400)
