"""In-place resizes: every release, ranks that share a pod, and several engines."""

import asyncio
import time
from itertools import cycle

import pytest

from e2e.harness.load import complete_once, load
from e2e.harness.namespace import identity
from e2e.harness.objects import ELASTIC, node_tool, on_node, release, simulating
from e2e.scenarios.nodes import NODE_2
from e2e.scenarios.steps import is_ready, leader_of, pod_url, serving, stalled

ONE_POD = {**ELASTIC, "ranksPerPod": 4}
# Replies of 1 s and of 8 s, so that waiting for the open ones would show.
SHORT, LONG = 20, 160
LONGEST_REPLY_SECONDS = 8


@pytest.mark.parametrize(
    ("engine", "steers"),
    [
        pytest.param(release("0.16.0"), False, id="0.16"),
        pytest.param(release("0.26.0"), True, id="0.26"),
        pytest.param(release("0.31.0"), True, id="0.31"),
        pytest.param(release("0.33.0", VLLM_USE_V2_MODEL_RUNNER="0"), True, id="0.33-v1"),
        pytest.param(release("0.35.0"), False, id="0.35"),
    ],
)
async def test_each_release_resizes_up_and_down_and_loses_nothing(space, figure, engine, steers):
    url = await serving(space, 2, elastic=ELASTIC, engine=engine)
    at_first = identity(space.all_pods[leader_of(space)])
    pauses = {"growth": [], "shrink": []}
    for before, size in zip((2, 3, 4, 3, 2, 4), (3, 4, 3, 2, 4, 2), strict=True):
        # In the first growth and the first shrink, a long reply is open on every rank.
        count = before if size == 3 else 0
        long_ones = [asyncio.create_task(complete_once(url, LONG)) for _ in range(count)]
        async with load(url, clients=4, tokens=(SHORT,), streamed=1) as tally:
            await space.scale("llm", size)
            await space.settled("llm", size)
        tally.replies += await asyncio.gather(*long_ones)
        assert (tally.faults, len(space.pods("llm"))) == ([], size)
        pauses["growth" if size > before else "shrink"].append(tally.longest_wait)
    for kind, seconds in pauses.items():
        figure(f"seconds of the longest pause in a {kind}", max(seconds))
    assert identity(space.all_pods[leader_of(space)]) == at_first
    assert space.events("RequestsCut") == []
    if steers:
        assert pauses["shrink"][0] < LONGEST_REPLY_SECONDS / 2


async def test_a_release_that_cannot_resize_is_refused_and_serves_on(space):
    url = await serving(space, 2, elastic=ELASTIC, engine=release("0.9.2"))
    async with load(url) as tally:
        await space.scale("llm", 3)
        assert "vLLM 0.9 cannot be resized" in await stalled(space, "ResizeRefused")
        await space.scale("llm", 2)
        await space.settled("llm", 2)
    assert tally.faults == []


async def test_all_ranks_in_one_pod_and_each_release_is_confirmed(space):
    url = await serving(space, 2, elastic=ONE_POD)
    [pod] = space.pods("llm")
    at_first = identity(space.all_pods[pod])
    async with load(url, tokens=(10, 30)) as tally:
        for size in (3, 4, 3, 2, 4, 2):
            await space.scale("llm", size)
            await space.settled("llm", size)
            await space.until(lambda: space.condition("llm", "GPUsReleased")["status"] == "True")
    assert (tally.faults, identity(space.all_pods[pod])) == ([], at_first)
    await space.until(lambda: len(space.events("RankGPUReleased")) == 3)
    assert list(space.pods("llm")) == [pod]


async def test_two_ranks_a_pod_and_any_size(space):
    elastic = {"minRanksPerEngine": 2, "maxRanksPerEngine": 6, "ranksPerPod": 2}
    async with load(await serving(space, 2, elastic=elastic), tokens=(10, 30)) as tally:
        for size, pods in ((3, 2), (6, 3), (5, 3), (2, 1)):
            await space.scale("llm", size)
            await space.settled("llm", size)
            assert len(space.pods("llm")) == pods
    assert (tally.faults, len(space.events("GPUReleased"))) == ([], 2)


async def test_no_growth_onto_a_gpu_that_a_removed_rank_still_holds(space, figure):
    """As in vllm-project/vllm#37357."""
    url = await serving(
        space,
        4,
        elastic=ONE_POD,
        engine=simulating(release_seconds=30),
        gpu={"release": {"timeoutSeconds": 10}},
    )
    [pod] = space.pods("llm")
    async with load(url, tokens=(10, 30)) as tally:
        await space.scale("llm", 3)
        await space.settled("llm", 3)
        await space.scale("llm", 4)
        asked = time.monotonic()
        assert "4 GPUs are in use, but its ranks need 3" in await stalled(space, "GPUInUse")
        figure("seconds until the status names the zombie", time.monotonic() - asked)
        await space.until(lambda: space.events("RankGPULeaked"))
        await space.settled("llm", 4)
    assert (tally.faults, list(space.pods("llm"))) == ([], [pod])
    assert len(space.events("RankGPUReleased")) == 1


@pytest.mark.alone
async def test_no_growth_onto_a_new_pod_whose_gpu_is_dirty(space):
    await space.apply(node_tool("others", NODE_2, "sleep", "infinity", gpus=13))
    await serving(space, 2, elastic=ELASTIC, podTemplate=on_node(NODE_2))
    await space.apply(node_tool("probe", NODE_2, "printenv", "NVIDIA_VISIBLE_DEVICES", gpus=1))
    await space.until(lambda: space.all_pods["probe"]["status"]["phase"] == "Succeeded")
    device = (await space.kubectl("logs", "probe")).strip()
    await space.apply(node_tool("zombie", NODE_2, "sim-gpu", "hold", device, "40000"))
    await space.until(lambda: is_ready(space.all_pods.get("zombie", {})))
    leader = leader_of(space)
    await space.scale("llm", 3)
    message = await stalled(space, "GPUInUse")
    assert (device in message, space.all_pods["zombie"]["metadata"]["uid"] in message) == (
        True,
    ) * 2
    await space.kubectl("delete", "pod", "zombie")
    await space.settled("llm", 3)
    assert leader_of(space) == leader


async def committing(space, leaders, size):
    async with asyncio.timeout(120):
        for leader in cycle(leaders):
            if f"committing {size}" in await space.kubectl("logs", leader, "--tail=1"):
                return leader
    return None


async def test_engines_resize_in_turn_and_the_other_takes_new_requests(space, figure):
    url = await serving(
        space,
        6,
        elastic={"minRanksPerEngine": 2, "maxRanksPerEngine": 3},
        engine=simulating(commit_seconds=6),
    )
    leaders = {each["name"] for each in space.deployments["llm"]["status"]["engines"]}
    async with load(url, clients=8, tokens=(10,), streamed=1) as tally:
        await space.scale("llm", 4)
        await space.settled("llm", 4)
    figure("seconds of the longest pause, with commits of 6 s", tally.longest_wait)
    assert (tally.faults, tally.longest_wait < 6) == ([], True)

    # A growth's commit comes unannounced, and a request that has just gone in waits through it.
    async with load(url, clients=8, tokens=(10,), streamed=1) as tally:
        await space.scale("llm", 5)
        reply = await complete_once(pod_url(space, await committing(space, leaders, 3)), 10)
        await space.settled("llm", 5)
    assert (tally.faults, reply.fault, reply.longest_wait < 3) == ([], None, True)
    engines = [status.get("engines", []) for status in space.statuses[-40:]]
    assert max(sum(each["phase"] == "Resizing" for each in seen) for seen in engines) == 1
    assert {each["name"] for each in engines[-1]} == leaders


async def test_a_target_that_changes_in_mid_resize_is_handled_after_it(space):
    url = await serving(space, 2, elastic=ONE_POD, engine=simulating(load_seconds=4))
    leader = leader_of(space)
    async with load(url) as tally:
        await space.scale("llm", 4)
        async with asyncio.timeout(60):
            while "asked for 4" not in await space.kubectl("logs", leader):
                await asyncio.sleep(0.1)
        await space.scale("llm", 3)
        await space.settled("llm", 3)
    calls = [line for line in (await space.kubectl("logs", leader)).split("\n") if "asked" in line]
    assert [line.partition("asked for ")[2] for line in calls] == [
        "4, with 0 calls open",
        "3, with 0 calls open",
    ]
    assert tally.faults == []
