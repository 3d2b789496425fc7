"""One engine of real vLLM over two pods, with a pipeline stage in each."""

import asyncio
import time

import pytest

from e2e.harness import faults
from e2e.real.build import MODEL_PATH, build_vllm_image
from e2e.real.clients import Clients
from e2e.real.test_moves import read
from e2e.real.test_scale_down import FLAGS, START_SECONDS
from e2e.scenarios.steps import failure_of, gone, leader_of, moves_of

pytestmark = [pytest.mark.timeout(1800), pytest.mark.needs.with_args(build_vllm_image)]

# With --enforce-eager it skips the warm-up that the second stage needs, and dies at its first step.
WARMS_UP = [*(f for f in FLAGS if f != "--enforce-eager"), "-cc.mode=2", "-cc.backend=eager"]
# The test image is set up for one pod.
OWN_NETWORK = [{"name": "GLOO_SOCKET_IFNAME", "value": "eth0"}]


async def test_it_answers_is_replaced_with_its_follower_and_drains(space, image, record_property):
    engine = {"image": image, "args": WARMS_UP, "env": OWN_NETWORK}
    engine |= {"pipelineParallel": 2, "nodes": 2}
    await space.deploy("llm", model=MODEL_PATH, engine=engine, gpu={"perRank": 0}, balancer={})
    await space.settled("llm", 1, START_SECONDS)
    url, leader = await space.url("llm"), leader_of(space)
    expected = await read(url)

    reply = asyncio.create_task(read(url, has_begun := asyncio.Event()))
    await has_begun.wait()
    await faults.kill_container(space.all_pods[f"{leader}-1"], "engine")
    killed_at = time.monotonic()
    assert f"{leader}-1" in await space.until(lambda: failure_of(space, leader), seconds=30)
    record_property("seconds until noticed", time.monotonic() - killed_at)
    await gone(space, leader, f"{leader}-1")
    await space.settled("llm", 1, START_SECONDS)
    record_property("seconds until replaced", time.monotonic() - killed_at)
    assert await reply == expected
    assert sum(n for (_, how), n in (await moves_of(space)).items() if how == "continued") == 1

    leader = leader_of(space)
    async with Clients.of(url) as clients:
        for stream in (True, False, True):
            clients.add(stream=stream)
        await space.until(lambda: clients.both_kinds_served(0), seconds=300)
        await space.evict(f"{leader}-1")
        evicted_at = time.monotonic()
        await space.until(lambda: leader not in space.all_pods, seconds=START_SECONDS)
    record_property("requests", len(clients.requests))
    assert any(each.open_at(evicted_at) for each in clients.requests)
    assert clients.lost() == []
