"""Whatever befalls a resize, it ends in a serving engine of the desired size."""

import asyncio
import signal
import time

import pytest

from e2e.harness import faults
from e2e.harness.kubectl import kubectl
from e2e.harness.load import complete_once, load
from e2e.harness.namespace import identity
from e2e.harness.objects import ELASTIC, release, simulating
from e2e.scenarios.nodes import NODE_1, NODE_2
from e2e.scenarios.steps import failure_of, leader_of, serving, stalled


async def next_resize_fails(space, fault):
    write = ("tee", "/tmp/resize-fault")
    await space.kubectl("exec", "--stdin", leader_of(space), "--", *write, stdin=fault)


async def called(space, leader, size):
    async with asyncio.timeout(90):
        while f"asked for {size}" not in await space.kubectl("logs", leader):
            await asyncio.sleep(0.1)


async def replaced(space, leader, size):
    await space.until(lambda: leader not in space.all_pods, seconds=180)
    await space.settled("llm", size)
    assert (await complete_once(await space.url("llm"), 5)).fault is None


@pytest.mark.parametrize(
    ("fault", "cause", "before", "size"),
    [
        ("timeout", "answered 408", 2, 3),
        ("commit", "answered 500", 2, 3),
        ("commit", "answered 500", 3, 2),
        ("hang", "did not end in time", 2, 3),
    ],
)
async def test_a_failed_call_replaces_the_engine_and_loses_only_what_froze_in_it(
    space, figure, fault, cause, before, size
):
    """After a failed commit, requests wait for the replacement."""
    url = await serving(space, before, elastic=ELASTIC, health={"startupTimeoutSeconds": 30})
    leader = leader_of(space)
    await next_resize_fails(space, fault)
    async with load(url, tokens=(10, 30)) as tally:
        await space.scale("llm", size)
        began = time.monotonic()
        await replaced(space, leader, size)
        figure("seconds until it was whole again", time.monotonic() - began)
    # A growth's commit comes unannounced, and a request that has just gone in freezes with it.
    cut = sum(int(message.split()[-4]) for message in space.events("RequestsCut"))
    assert len(tally.faults) == (cut if (fault, size) == ("commit", 3) else 0), tally.faults
    figure("requests lost", len(tally.faults))
    [failure] = space.deployments["llm"]["status"]["recentFailures"]
    assert (failure["pod"], cause in failure["message"]) == (leader, True)


async def test_a_joining_rank_dies(space):
    """As in ai-dynamo/dynamo#12991."""
    url = await serving(space, 2, elastic=ELASTIC, engine=simulating(load_seconds=8))
    leader, at_first = leader_of(space), set(space.pods("llm"))
    async with load(url, tokens=(10, 30)) as tally:
        await space.scale("llm", 3)
        await called(space, leader, 3)
        [joiner] = set(space.pods("llm")) - at_first
        await asyncio.sleep(2)
        await space.signal_process(joiner, "e2e.sim.rank", signal.SIGKILL)
        await replaced(space, leader, 3)
    assert tally.faults == []
    assert "answered 500" in space.deployments["llm"]["status"]["recentFailures"][0]["message"]


async def test_a_joining_rank_dies_and_takes_the_others_with_it(space):
    engine = simulating(load_seconds=8, transfer_breaks=1)
    url = await serving(space, 2, elastic=ELASTIC, engine=engine)
    leader, at_first = leader_of(space), set(space.pods("llm"))
    async with load(url, clients=4, tokens=(200,)) as tally:
        await space.scale("llm", 3)
        await called(space, leader, 3)
        [joiner] = set(space.pods("llm")) - at_first
        await asyncio.sleep(2)
        await space.signal_process(joiner, "e2e.sim.rank", signal.SIGKILL)
        killed = time.monotonic()
        await replaced(space, leader, 3)
    lost = [reply for reply in tally.replies if reply.fault]
    assert 0 < len(lost) <= 4, "one for each client, which was in the engine"
    assert all(reply.ended < killed + 30 for reply in lost)


async def test_a_leader_that_restarts_at_its_launch_size_grows_again(space):
    await serving(space, 4, elastic=ELASTIC)
    leader = leader_of(space)
    await faults.kill_container(space.all_pods[leader], "engine")
    await space.until(lambda: space.deployments["llm"]["status"]["readyReplicas"] < 4)
    await space.settled("llm", 4)
    assert (await complete_once(await space.url("llm"), 5)).fault is None
    assert leader_of(space) == leader


@pytest.mark.parametrize("version", ["0.26.0", "0.33.0"])
async def test_a_sidecar_that_restarts_in_mid_call_sees_the_resize_through(space, version):
    engine = release(version, SIM_LOAD_SECONDS="10")
    await serving(space, 2, elastic=ELASTIC, engine=engine)
    leader = leader_of(space)
    uid, (_, engine_id) = identity(space.all_pods[leader])
    await space.scale("llm", 3)
    await called(space, leader, 3)
    await faults.kill_container(space.all_pods[leader], "sidecar")
    # The new pod is about to hold a rank, and must not be taken for spare meanwhile.
    await space.scale("llm", 2)
    await space.until(lambda: len(space.departures.gone()) == 1)
    await space.settled("llm", 2)
    log = await space.kubectl("logs", leader)
    assert 0 < log.find("size is now 3") < log.find("size is now 2")
    assert identity(space.all_pods[leader])[0] == uid
    assert identity(space.all_pods[leader])[1][1] == engine_id


@pytest.mark.parametrize("while_growing", [False, True])
async def test_an_evicted_follower_loses_nothing(space, while_growing):
    url = await serving(space, 2, elastic=ELASTIC, engine=simulating(load_seconds=4))
    leader, size = leader_of(space), 2 + while_growing
    [follower] = set(space.pods("llm")) - {leader}
    async with load(url) as tally:
        if while_growing:
            await space.scale("llm", 3)
            await called(space, leader, 3)
            [follower] = set(space.pods("llm")) - {leader, follower}
        await space.evict(follower)
        await replaced(space, leader, size)
    assert tally.faults == []


@pytest.mark.parametrize(
    ("version", "while_growing"),
    [pytest.param("0.33.0", False, marks=pytest.mark.core), ("0.33.0", True), ("0.16.0", False)],
)
async def test_a_dead_worker_behind_a_live_api_is_found(space, figure, version, while_growing):
    engine = release(version, SIM_LOAD_SECONDS="15" if while_growing else "1")
    url = await serving(space, 2, elastic=ELASTIC, engine=engine)
    leader, size = leader_of(space), 2 + while_growing
    [follower] = set(space.pods("llm")) - {leader}
    if while_growing:
        await space.scale("llm", 3)
        await called(space, leader, 3)
    await space.signal_process(follower, "e2e.sim.rank", signal.SIGKILL)
    killed = time.monotonic()
    cause = await space.until(lambda: failure_of(space, leader), seconds=30)
    figure("seconds until a dead worker was acted on", time.monotonic() - killed)
    assert "the RayWorkerProc of rank 1 has died" in cause
    async with load(url, clients=2) as tally:
        await replaced(space, leader, size)
    assert tally.faults == [], "requests wait for the replacement"


async def test_a_rank_takes_longer_to_join_than_the_others_wait(space):
    engine = simulating(load_seconds=20, join_timeout_seconds=5)
    await serving(space, 2, elastic=ELASTIC, engine=engine)
    leader = leader_of(space)
    await space.scale("llm", 3)
    assert "of rank 0 has died" in await space.until(lambda: failure_of(space, leader))
    await stalled(space, "ResizeFailed")
    await space.until(lambda: len(space.pods("llm")) == 2)
    assert (await complete_once(await space.url("llm"), 5)).fault is None


async def test_a_size_that_has_failed_twice_is_not_tried_again(space):
    engine = {"env": [{"name": "SIM_FAULT_FILE", "value": "/etc/fault/word"}]}
    await space.kubectl("create", "configmap", "fault", "--from-literal=word=timeout")
    mount = {"name": "engine", "volumeMounts": [{"name": "fault", "mountPath": "/etc/fault"}]}
    volume = {"name": "fault", "configMap": {"name": "fault"}}
    template = {"spec": {"containers": [mount], "volumes": [volume]}}
    url = await serving(space, 2, elastic=ELASTIC, engine=engine, podTemplate=template)
    async with load(url, clients=2) as tally:
        await space.scale("llm", 3)
        assert "answered 408" in await stalled(space, "ResizeFailed")
        made = len(space.events("PodCreated"))
        await asyncio.sleep(30)
        assert len(space.events("PodCreated")) == made
        assert space.condition("llm", "Stalled")["reason"] == "ResizeFailed"
        await space.scale("llm", 2)
        await space.settled("llm", 2)
    assert tally.faults == []


@pytest.mark.alone
async def test_a_followers_node_is_lost(space, figure):
    await serving_on_both_nodes(space)
    leader = leader_of(space)
    async with faults.node_lost(NODE_2):
        began = time.monotonic()
        await space.until(lambda: space.condition("llm", "Ready")["status"] == "False")
        await space.until(lambda: leader not in space.all_pods, seconds=200)
        await space.until(lambda: space.deployments["llm"]["status"]["readyReplicas"] == 3)
        figure("seconds until 3 ranks served again", time.monotonic() - began)
        assert (await complete_once(await space.url("llm"), 5)).fault is None
    await space.settled("llm", 3)


async def serving_on_both_nodes(space):
    """A pod on a cordoned node is replaced, so the other is steered away from with a taint."""
    taint = "scenario=elsewhere:NoSchedule"
    for avoided, size in ((NODE_2, 2), (NODE_1, 3)):
        await kubectl("taint", "node", avoided, taint)
        try:
            await serving(space, size, elastic=ELASTIC)
        finally:
            await kubectl("taint", "node", avoided, f"{taint}-")
