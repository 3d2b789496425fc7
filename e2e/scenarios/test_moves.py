"""Open replies go on elsewhere, so a drain, a crash or a resize costs their clients a pause."""

import asyncio
import time

import pytest

from e2e.harness import faults as inject
from e2e.harness.kubectl import kubectl
from e2e.harness.load import complete_once
from e2e.harness.objects import ELASTIC, simulating
from e2e.scenarios.nodes import NODE_1, NODE_2
from e2e.scenarios.steps import CHANGED, balancers, busiest, faults, gone, moves_of, serving


def long_replies(url, count=4, tokens=600):
    return [asyncio.create_task(complete_once(url, tokens, prompt=str(n))) for n in range(count)]


@pytest.mark.core
async def test_a_leaving_pod_and_then_a_killed_one_lose_no_reply(space):
    url = await serving(space, 2, balancer={}, drain={"moveAfterSeconds": 1})
    replies = long_replies(url, count=16)
    await busiest(space, 16)
    await space.scale("llm", 1)
    await space.until(lambda: space.events("GPUReleased"))
    assert not any(each.done() for each in replies)
    await space.settled("llm", 1)
    [last] = space.pods("llm")
    await space.kubectl("delete", "pod", last, "--force", "--grace-period=0", "--wait=false")
    assert await faults(replies) == []
    assert (await moves_of(space))["drain", "continued"] >= 1


@pytest.mark.parametrize("part", ["engine", "sidecar"])
async def test_replies_wait_for_the_only_engine_to_start_again(space, part):
    url = await serving(space, balancer={}, engine=simulating(load_seconds=15))
    replies = [
        *long_replies(url, tokens=200),
        asyncio.create_task(complete_once(url, 200, stream=False)),
    ]
    pod = await busiest(space, 5)
    # A stream with no token yet would be sent again, not continued.
    await asyncio.sleep(2)
    await inject.kill_container(space.all_pods[pod], part)
    assert await faults(replies) == []
    assert (await moves_of(space))["crash", "continued"] == 4


@pytest.mark.parametrize("is_same_model", [True, False])
async def test_a_rollout_moves_replies_only_to_the_same_model(space, is_same_model):
    url = await serving(space, balancer={}, drain={"moveAfterSeconds": 0})
    replies = long_replies(url, tokens=700)
    old = await busiest(space, 4)
    await space.change("llm", engine=CHANGED if is_same_model else {"args": ["--revision=v2"]})
    await gone(space, old)
    assert all(each.done() != is_same_model for each in replies)
    assert await faults(replies) == []


async def test_a_resize_does_not_wait_for_long_replies(space):
    url = await serving(space, 2, balancer={}, elastic=ELASTIC | {"ranksPerPod": 4})
    replies = long_replies(url, tokens=1200)
    await busiest(space, 4)
    longest = 0
    for size in (4, 2):
        await space.scale("llm", size)
        settled = asyncio.create_task(space.settled("llm", size))
        while not settled.done():
            began = time.monotonic()
            assert (await complete_once(url, 2)).fault is None
            longest = max(longest, time.monotonic() - began)
        await settled
    assert (longest < 15, any(each.done() for each in replies)) == (True, False), longest
    assert await faults(replies) == []


@pytest.mark.alone
async def test_balancers_keep_off_spot_nodes(space):
    label = "karpenter.sh/capacity-type"
    for spot, other in ((NODE_1, NODE_2), (NODE_2, NODE_1)):
        await kubectl("label", "node", spot, f"{label}=spot")
        try:
            await serving(space, name=other, balancer={})
        finally:
            await kubectl("label", "node", spot, f"{label}-")
        nodes = {pod["spec"]["nodeName"] for pod in balancers(space, other).values()}
        assert nodes == {other}
