"""The straight path: up and down, replicated and in place."""

import asyncio

import aiohttp
import pytest

from e2e.harness.departures import gate_is_open
from e2e.harness.load import complete_once, load
from e2e.harness.namespace import identity
from e2e.scenarios.steps import open_requests

pytestmark = pytest.mark.core


async def test_replicated_1_3_1_loses_nothing_and_confirms_each_gpu(space):
    await space.apply_example("replicated")
    await space.settled("replicated", 1)
    url = await space.url("replicated")
    await space.scale("replicated", 3)
    await space.settled("replicated", 3)
    # Started now, and with this many clients, so that every pod has connections to lose.
    async with load(url, clients=24) as tally:
        await asyncio.sleep(2)
        await space.scale("replicated", 1)
        await space.settled("replicated", 1)
    assert (tally.faults, tally.sent > 24) == ([], True)
    assert (len(space.departures.gone()), space.departures.out_of_order()) == (2, {})
    assert len(space.events("GPUReleased")) == 2
    assert space.condition("replicated", "GPUsReleased")["status"] == "True"
    async with aiohttp.request("POST", f"{url}/scale_elastic_ep", json={}) as reply:
        assert reply.status == 404


async def test_elastic_resizes_in_place_and_loses_nothing(space):
    await space.apply_example("elastic")
    await space.settled("elastic", 2)
    leader = space.deployments["elastic"]["status"]["engines"][0]["name"]
    at_first = identity(space.all_pods[leader])
    async with load(await space.url("elastic"), clients=12, tokens=(10, 30)) as tally:
        for size in (3, 4, 3, 2, 4, 2):
            await space.scale("elastic", size)
            await space.settled("elastic", size)
            assert len(space.pods("elastic")) == size
    assert (tally.faults, tally.sent > 12) == ([], True)
    assert identity(space.all_pods[leader]) == at_first
    assert (len(space.departures.gone()), space.departures.out_of_order()) == (4, {})


async def test_a_drain_is_taken_back(space):
    await space.deploy("llm")
    await space.settled("llm", 1)
    [pod] = space.pods("llm")
    [long_reply] = await open_requests(space, pod, tokens=200, count=1)
    await space.scale("llm", 0)
    await space.until(lambda: not gate_is_open(space.all_pods[pod]))
    await space.scale("llm", 1)
    await space.until(lambda: space.events("DrainTakenBack"))
    await space.settled("llm", 1)
    assert (await long_reply).fault is None
    assert list(space.pods("llm")) == [pod]
    assert (await complete_once(await space.url("llm"), tokens=2)).fault is None
