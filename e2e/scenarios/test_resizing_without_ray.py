"""`elastic.backend: mp`, where each rank is a server of its own."""

import asyncio
import signal

import aiohttp
import pytest

from e2e.harness import faults as inject
from e2e.harness.load import complete_once
from e2e.harness.namespace import identity
from e2e.harness.objects import ELASTIC, release, simulating
from e2e.scenarios.steps import (
    address_of,
    failure_of,
    faults,
    gone,
    leader_of,
    open_requests,
    serving,
    stalled,
)

WITHOUT_RAY = ELASTIC | {"backend": "mp"}


async def ranks_that_answer(url):
    async def ask():
        body = {"prompt": "Hi", "max_tokens": 20}
        async with aiohttp.request("POST", f"{url}/v1/completions", json=body) as reply:
            return (await reply.json())["choices"][0]["text"].partition("t")[0]

    return len(set(await asyncio.gather(*(ask() for _ in range(8)))))


@pytest.mark.parametrize("ranks_per_pod", [1, 2])
async def test_it_grows_and_shrinks_with_long_replies_open(space, ranks_per_pod):
    elastic = WITHOUT_RAY | {"ranksPerPod": ranks_per_pod}
    url = await serving(space, 2, elastic=elastic, engine=simulating(load_seconds=8))
    leader = leader_of(space)
    before = identity(space.all_pods[leader])
    for size in (4, 3, 4, 2):
        requests = await open_requests(space, leader, 200, count=6)
        await space.scale("llm", size)
        await space.settled("llm", size)
        assert await faults(requests) == []
        await asyncio.sleep(1)
        assert await ranks_that_answer(url) == size
    assert identity(space.all_pods[leader]) == before
    assert not space.events("GPULeaked") + space.events("RankGPULeaked")


async def test_a_growth_outlives_the_leaders_sidecar(space):
    url = await serving(space, 2, elastic=WITHOUT_RAY, engine=simulating(load_seconds=20))
    leader = leader_of(space)
    await space.scale("llm", 3)
    await space.until(lambda: space.events("Resizing"))
    await asyncio.sleep(5)
    await inject.kill_container(space.all_pods[leader], "sidecar")
    await space.settled("llm", 3)
    assert (leader_of(space), await ranks_that_answer(url)) == (leader, 3)


async def test_a_dead_rank_has_its_engine_replaced(space):
    url = await serving(space, 2, elastic=WITHOUT_RAY)
    leader = leader_of(space)
    [follower] = set(space.pods("llm")) - {leader}
    await space.signal_process(follower, "e2e.sim.rank", signal.SIGKILL)
    assert "rank 1" in await space.until(lambda: failure_of(space, leader), seconds=30)
    await gone(space, leader, follower)
    await space.settled("llm", 2)
    assert (await complete_once(url, 5)).fault is None


async def test_only_the_leader_reaches_a_rank_and_only_its_pods_the_agent(space):
    await serving(space, 2, elastic=WITHOUT_RAY)
    leader = leader_of(space)
    [follower] = set(space.pods("llm")) - {leader}
    with pytest.raises(aiohttp.ClientConnectionError):
        async with aiohttp.request("GET", f"http://{address_of(space, follower)}:8200/health"):
            pass
    url = f"http://{address_of(space, leader)}:8400/size"
    async with aiohttp.request("POST", url) as reply:
        assert reply.status == 403


async def test_a_release_that_cannot_do_it_says_so(space):
    await space.deploy("llm", replicas=2, elastic=WITHOUT_RAY, engine=release("0.31.0"))
    assert "not compatible with data_parallel_external_lb" in await stalled(space, "CrashLoop")
