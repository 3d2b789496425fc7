"""Engines with a fixed shape, and above all those whose pods start, drain and fail as one."""

import asyncio
import json
import os
import signal
import time

import aiohttp
import pytest

from e2e.harness import faults as inject
from e2e.harness.kubectl import KubectlError, kubectl
from e2e.harness.load import complete_once
from e2e.harness.objects import node_tool, on_node, simulating
from e2e.scenarios.nodes import NODE_1, NODE_2
from e2e.scenarios.steps import (
    CHANGED,
    failure_of,
    faults,
    gone,
    leader_of,
    limit_gpus,
    open_requests,
    serving,
    stalled,
)
from e2e.scenarios.test_moves import long_replies

TWO_PODS = {"pipelineParallel": 2, "nodes": 2}
# The simulated nodes have 16 GPUs each.
APART = {"tensorParallel": 9, **TWO_PODS}


def groups(space, name="llm"):
    return [each["pods"] for each in space.deployments[name]["status"]["engines"]]


def placed(space, name="llm"):
    return {pod_name for pod_name, pod in space.pods(name).items() if "nodeName" in pod["spec"]}


async def ask_rank(url, rank, tokens):
    body, headers = {"prompt": "Hi", "max_tokens": tokens}, {"X-data-parallel-rank": str(rank)}
    async with aiohttp.request(
        "POST", f"{url}/v1/completions", json=body, headers=headers
    ) as reply:
        return (await reply.json())["choices"][0]["text"]


def gpus_of(pod):
    return int(pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])


@pytest.mark.parametrize(
    ("engine", "gpus", "ranks"),
    [
        ({"dataParallel": 2}, [2], 2),
        ({"pipelineParallel": 2}, [2], 1),
        ({"args": ["-pp", "2"]}, [2], 1),
        ({"dataParallel": 2, "nodes": 2}, [1, 1], 2),
        ({"dataParallel": 2, "tensorParallel": 2, "nodes": 4}, [1, 1, 1, 1], 2),
    ],
    ids=str,
)
async def test_each_shape_serves_from_all_of_its_ranks(space, engine, gpus, ranks):
    url = await serving(space, engine=engine)
    assert [gpus_of(pod) for pod in space.pods("llm").values()] == gpus
    texts = await asyncio.gather(*(ask_rank(url, rank, 1) for rank in range(ranks)))
    assert texts == [f" r{rank}t1" for rank in range(ranks)]


async def test_two_groups_become_one_under_load_and_every_gpu_is_confirmed_free(space):
    await serving(space, 2, engine=TWO_PODS | simulating(load_seconds=10))
    before = set(space.pods("llm"))
    requests = [
        each for leader, _ in groups(space) for each in await open_requests(space, leader, 300)
    ]
    await space.scale("llm", 1)
    await space.settled("llm", 1)
    assert await faults(requests) == []
    status = space.deployments["llm"]["status"]
    verdicts = {each["pod"]: each["outcome"] for each in status["gpuVerdicts"]}
    assert verdicts == dict.fromkeys(before - set(space.pods("llm")), "Released")
    assert (len(verdicts), status.get("recentFailures")) == (2, None)


async def test_evicting_a_follower_drains_its_group_and_the_budget_keeps_the_other(space):
    await serving(space, 2, engine=TWO_PODS | simulating(load_seconds=10))
    (leader, follower), others = groups(space)
    requests = await open_requests(space, leader, 300)
    await space.evict(follower)
    for pod in others:
        with pytest.raises(KubectlError, match="disruption budget"):
            await space.evict(pod)
    assert await faults(requests) == []
    await gone(space, leader, follower)
    await space.settled("llm", 2)
    assert others in groups(space)


@pytest.mark.parametrize("member", [0, 1], ids=["leader", "follower"])
async def test_a_dead_member_has_its_group_replaced_and_the_replies_moved(space, figure, member):
    url = await serving(space, engine=TWO_PODS | simulating(load_seconds=10), balancer={})
    [pods] = groups(space)
    replies = long_replies(url, tokens=200)
    await open_requests(space, pods[0], 1, count=4)
    await inject.kill_container(space.all_pods[pods[member]], "engine")
    began = time.monotonic()
    assert pods[member] in await space.until(lambda: failure_of(space, pods[0]), seconds=30)
    figure("seconds until a dead member is noticed", time.monotonic() - began)
    assert await faults(replies) == []
    await gone(space, *pods)


async def test_one_frozen_rank_is_noticed_while_the_other_works(space):
    url = await serving(space, engine={"dataParallel": 2})
    busy = asyncio.create_task(ask_rank(url, 0, 2000))
    await space.signal_process(leader_of(space), '"rank": 1', signal.SIGSTOP)
    await space.until(lambda: space.condition("llm", "Ready")["reason"] == "EngineUnresponsive")
    assert not busy.done()
    busy.cancel()


async def test_a_group_that_cannot_start_says_why(space):
    await space.deploy("llm", engine=TWO_PODS | {"args": ["--max-model-length=1"]})
    assert "unrecognized arguments" in await stalled(space, "ReplacementBackOff")
    failed = set(space.all_pods)
    await space.until(lambda: set(space.all_pods) - failed, "the next attempt")
    await asyncio.sleep(1)
    assert space.condition("llm", "Stalled")["reason"] == "ReplacementBackOff"


async def test_a_custom_engine_is_told_its_place_in_the_group(space):
    command = (
        "exec vllm serve sim --host=$LLMSCALER_HOST --port=$LLMSCALER_PORT -pp 2 "
        "--nnodes=$LLMSCALER_NODES --node-rank=$LLMSCALER_NODE_RANK "
        "--master-addr=$LLMSCALER_LEADER_IP $(test $LLMSCALER_NODE_RANK = 0 || echo --headless)"
    )
    engine = {"type": "custom", "image": os.environ["SIM_IMAGE"], "command": ["sh", "-c", command]}
    url = await serving(space, engine=engine | TWO_PODS)
    assert (await complete_once(url, 5)).fault is None


async def test_a_group_stays_in_one_topology_domain_through_a_rollout(space):
    engine = {"dataParallel": 3, "nodes": 3, "topologyKey": "kubernetes.io/hostname"}
    # Left to itself, the scheduler would now spread them.
    spread = {"maxSkew": 1, "topologyKey": engine["topologyKey"]}
    spread |= {"whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {}}
    await serving(
        space, engine=engine, podTemplate={"spec": {"topologySpreadConstraints": [spread]}}
    )
    requests = await open_requests(space, leader_of(space), 300)
    await space.change("llm", engine=CHANGED)
    await space.settled("llm", 1)
    assert await faults(requests) == []
    assert len({pod["spec"]["nodeName"] for pod in space.pods("llm").values()}) == 1


async def test_with_quota_for_one_and_a_half_no_pod_of_the_half_is_scheduled(space):
    await limit_gpus(space, 3)
    await space.deploy("llm", replicas=2, engine=TWO_PODS)
    assert "exceeded quota" in await stalled(space, "PodRejected")
    await space.until(lambda: space.deployments["llm"]["status"]["readyReplicas"] == 1)
    [half] = set(space.pods("llm")) - placed(space)
    await gone(space, half)
    await asyncio.sleep(5)
    assert len(space.pods("llm")) == 2
    await space.kubectl("delete", "quota", "gpus")
    await space.settled("llm", 2)


@pytest.mark.alone
async def test_with_gpus_for_one_and_a_half_the_half_gives_its_gpus_back(space):
    engine = {"tensorParallel": 5, **TWO_PODS}
    await space.deploy("llm", replicas=2, engine=engine, podTemplate=on_node(NODE_2))
    await space.until(lambda: len(placed(space)) == 3)
    await space.until(lambda: len(space.pods("llm")) == 2, "the half to go")
    assert "Insufficient nvidia.com/gpu" in await stalled(space, "Unschedulable")
    assert (await complete_once(await space.url("llm"), 5)).fault is None


@pytest.mark.alone
async def test_two_deployments_that_each_have_half_do_not_wait_for_ever(space, figure):
    await space.apply(node_tool("tenant", NODE_2, "sleep", "600", gpus=16))
    await space.deploy("first", engine=APART)
    await space.until(lambda: len(placed(space, "first")) == 1)
    # Only the second can have the node that comes free.
    await kubectl("cordon", NODE_2)
    try:
        await space.kubectl("delete", "pod", "tenant")
        stays = {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}
        await space.deploy("second", engine=APART, podTemplate={"spec": {"tolerations": [stays]}})
        await space.until(lambda: len(placed(space, "second")) == 1)
    finally:
        await kubectl("uncordon", NODE_2)
    began = time.monotonic()
    assert len(placed(space, "first")) == 1

    def ready():
        return sum(each["status"]["readyReplicas"] for each in space.deployments.values())

    await space.until(ready, "one of them to serve", 180)
    figure("seconds until one of two halves serves", time.monotonic() - began)


@pytest.mark.alone
async def test_a_followers_lost_node_is_noticed_within_30_seconds(space, figure):
    await space.apply(node_tool("tenant", NODE_2, "sleep", "600", gpus=16))
    await space.deploy("llm", engine=APART)
    await space.until(lambda: placed(space))
    await space.kubectl("delete", "pod", "tenant")
    await space.settled("llm", 1)
    [(leader, follower)] = groups(space)
    assert [space.all_pods[pod]["spec"]["nodeName"] for pod in (leader, follower)] == [
        NODE_1,
        NODE_2,
    ]
    [request] = await open_requests(space, leader, 2000, count=1)
    async with inject.node_lost(NODE_2):
        began = time.monotonic()
        # A real rank waits for its peer in the next step. The simulated one must be told.
        await space.signal_process(leader, "e2e.sim.rank", signal.SIGSTOP)
        assert follower in await space.until(lambda: failure_of(space, leader), seconds=30)
        figure("seconds until a follower's lost node is noticed", time.monotonic() - began)
        assert (await asyncio.wait_for(request, 15)).fault
    await gone(space, leader, follower)


@pytest.mark.alone
async def test_volcano_gets_a_pod_group_that_goes_with_its_leader(space):
    await space.deploy("llm", engine=TWO_PODS, podTemplate={"spec": {"schedulerName": "volcano"}})
    assert "install Volcano" in await stalled(space, "PodRejected")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "podgroups.scheduling.volcano.sh"},
        "spec": {
            "group": "scheduling.volcano.sh",
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}],
        },
    }
    await space.apply(crd)
    try:
        await space.until(lambda: len(space.pods("llm")) == 2)
        [group] = json.loads(await space.kubectl("get", "podgroups", "--output=json"))["items"]
        leader = space.all_pods[group["metadata"]["name"]]
        assert group["spec"] == {"minMember": 2, "minResources": {"nvidia.com/gpu": 2}}
        assert group["metadata"]["ownerReferences"][0]["uid"] == leader["metadata"]["uid"]
        annotations = (pod["metadata"]["annotations"] for pod in space.pods("llm").values())
        names = {each["scheduling.k8s.io/group-name"] for each in annotations}
        assert names == {group["metadata"]["name"]}
    finally:
        await kubectl("delete", "crd", crd["metadata"]["name"])
