"""Evictions, the PodDisruptionBudget, and nodes that are going away."""

import asyncio
import json
import time

import pytest

from e2e.harness import operator
from e2e.harness.kubectl import KubectlError, kubectl
from e2e.harness.load import load
from e2e.harness.objects import ELASTIC, simulating
from e2e.scenarios.nodes import NODE_1, NODE_2
from e2e.scenarios.steps import (
    PodCounts,
    faults,
    gone,
    is_ready,
    limit_gpus,
    open_requests,
    serving,
)

SCHEDULABLE = {"unschedulable": None, "taints": None}


async def budget_allows(space, evictions):
    """The budget's status lags behind the pods' readiness."""
    await space.kubectl(
        "wait", "pdb/llm", f"--for=jsonpath={{.status.disruptionsAllowed}}={evictions}"
    )


async def evict_when_allowed(space, pod):
    await budget_allows(space, 1)
    await space.evict(pod)


async def keep_evicting(space, pod):
    """As `kubectl drain` does, but with hardly a pause. Returns how often it was refused."""
    refusals = 0
    async with asyncio.timeout(120):
        while pod in space.all_pods:
            try:
                await space.evict(pod)
                break
            except KubectlError as error:
                if "disruption budget" not in str(error):
                    raise
            refusals += 1
            await asyncio.sleep(0.5)
    return refusals


async def drain_node(space, node, *options):
    ours = f"--pod-selector=scenario={space.name}"
    await kubectl("drain", node, ours, "--delete-emptydir-data", "--timeout=120s", *options)


def labelled(space):
    return {"metadata": {"labels": {"scenario": space.name}}}


def taint(key):
    return {"taints": [{"key": key, "effect": "NoSchedule"}]}


async def set_nodes(spec, *nodes):
    await kubectl("patch", "nodes", *nodes, "--patch", json.dumps({"spec": spec}))


def do_not_disrupt(pod):
    return pod["metadata"]["annotations"].get("karpenter.sh/do-not-disrupt") == "true"


@pytest.fixture
async def _nodes_restored():
    yield
    await set_nodes(SCHEDULABLE, NODE_1, NODE_2)


async def test_an_eviction_finishes_running_and_queued_requests_and_the_next_one_waits(space):
    url = await serving(
        space, 2, engine={"args": ["--max-num-seqs=3"], **simulating(load_seconds=4)}
    )
    first, second = space.pods("llm")
    requests = await open_requests(space, first, tokens=60, count=8)
    async with load(url, clients=2) as tally:
        await evict_when_allowed(space, first)
        with pytest.raises(KubectlError, match="disruption budget"):
            await space.evict(second)
        await gone(space, first)
        await space.settled("llm", 2)
    assert (await faults(requests), tally.faults) == ([], [])


async def test_evicting_a_follower_replaces_its_engine_and_loses_nothing(space):
    url = await serving(space, 2, elastic=ELASTIC)
    leader, follower = space.deployments["llm"]["status"]["engines"][0]["pods"]
    async with load(url) as tally:
        await evict_when_allowed(space, follower)
        await gone(space, leader, follower)
        await space.settled("llm", 2)
    assert (tally.faults, len(space.events("GPUReleased"))) == ([], 2)


async def test_with_the_quota_used_up_the_second_eviction_waits_for_a_replacement(space, figure):
    url = await serving(space, 2, engine=simulating(load_seconds=6))
    first, second = space.pods("llm")
    await limit_gpus(space, 2)
    counts = PodCounts(space)
    async with load(url) as tally:
        await evict_when_allowed(space, first)
        refusals = await keep_evicting(space, second)
        await gone(space, first, second)
        await space.settled("llm", 2)
    figure("requests, none lost", tally.sent)
    assert (counts.fewest_ready, refusals > 0, tally.faults) == (1, True, [])


async def test_a_quota_that_admits_no_replacement_does_not_block_evictions_for_good(space, figure):
    await serving(space, 2, drain={"timeoutSeconds": 15})
    first, second = space.pods("llm")
    await limit_gpus(space, 0)
    await evict_when_allowed(space, first)
    began = time.monotonic()
    await keep_evicting(space, second)
    figure("seconds until the last pod could be evicted", took := time.monotonic() - began)
    assert 13 < took < 45
    await gone(space, first, second)


@pytest.mark.alone
@pytest.mark.usefixtures("_nodes_restored")
async def test_cordoning_a_whole_pool_keeps_the_surge(space, figure):
    await kubectl("cordon", NODE_1)
    url = await serving(space, 4, rollout={"maxSurge": 1})
    old, counts = set(space.pods("llm")), PodCounts(space)
    async with load(url) as tally:
        await kubectl("cordon", NODE_2)
        await space.until(lambda: space.events("FailedScheduling"))
        # The new pool takes a while to come up.
        await asyncio.sleep(5)
        await kubectl("uncordon", NODE_1)
        await gone(space, *old)
        await space.settled("llm", 4)
    figure("requests, none lost", tally.sent)
    assert (counts.most_pods, counts.fewest_ready, tally.faults) == (5, 4, [])


@pytest.mark.alone
@pytest.mark.usefixtures("_nodes_restored")
async def test_the_only_replica_cannot_be_evicted_while_its_replacement_loads(space):
    url = await serving(space, engine=simulating(load_seconds=12))
    [(old, pod)] = space.pods("llm").items()
    # Or no node autoscaler would ever pick its node.
    await budget_allows(space, 1)
    await space.until(lambda: not do_not_disrupt(space.all_pods[old]))
    counts = PodCounts(space)
    async with load(url) as tally:
        await kubectl("cordon", pod["spec"]["nodeName"])
        [new] = await space.until(lambda: set(space.pods("llm")) - {old})
        await space.until(lambda: do_not_disrupt(space.all_pods[new]), "do-not-disrupt")
        assert not is_ready(space.all_pods[new])
        await budget_allows(space, 0)
        refusals = await keep_evicting(space, old)
        await space.settled("llm", 1)
    assert (counts.fewest_ready, refusals > 0, tally.faults) == (1, True, [])
    assert not do_not_disrupt(space.all_pods[new])
    await budget_allows(space, 1)


@pytest.mark.alone
@pytest.mark.usefixtures("_nodes_restored")
async def test_when_a_node_is_going_away_the_replacement_starts_first(space):
    url = await serving(space, podTemplate=labelled(space))
    ready = []
    space.on_pod_change = lambda: ready.append(sum(map(is_ready, space.pods("llm").values())))
    async with load(url) as tally:
        for spec in (
            {"unschedulable": True},
            taint("ToBeDeletedByClusterAutoscaler"),
            taint("karpenter.sh/disrupted"),
        ):
            [(name, pod)] = space.pods("llm").items()
            await set_nodes(spec, pod["spec"]["nodeName"])
            await gone(space, name)
            await space.settled("llm", 1)
            await set_nodes(SCHEDULABLE, pod["spec"]["nodeName"])
        assert min(ready) == 1
        [pod] = space.pods("llm").values()
        await drain_node(space, pod["spec"]["nodeName"])
        await space.settled("llm", 1)
    assert (tally.faults, len(space.events("GPUReleased"))) == ([], 4)


@pytest.mark.alone
@pytest.mark.usefixtures("_nodes_restored")
async def test_the_budget_does_not_block_a_node_for_good(space):
    await kubectl("cordon", NODE_1)
    await serving(space, 2, podTemplate=labelled(space), drain={"timeoutSeconds": 10})
    began = time.monotonic()
    await drain_node(space, NODE_2)
    assert time.monotonic() - began > 10
    assert len(space.events("GPUReleased")) == 2


@pytest.mark.alone
@pytest.mark.usefixtures("_nodes_restored")
async def test_with_the_operator_down_deletion_eviction_and_drain_lose_nothing(space):
    def spread(name):
        selector = {"matchLabels": {"llmscaler.dev/deployment": name}}
        rule = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "labelSelector": selector}
        return {
            "spec": {"topologySpreadConstraints": [{**rule, "whenUnsatisfiable": "DoNotSchedule"}]}
        }

    def one_of(name):
        return next(n for n, pod in space.pods(name).items() if pod["spec"]["nodeName"] == NODE_2)

    urls = await asyncio.gather(
        serving(space, 2, "deleted", podTemplate=spread("deleted")),
        serving(space, 2, "evicted", podTemplate=spread("evicted")),
        serving(space, 2, "drained", podTemplate=spread("drained") | labelled(space)),
    )
    victims = [one_of(name) for name in ("deleted", "evicted", "drained")]
    async with load(urls[0]) as a, load(urls[1]) as b, load(urls[2]) as c:
        async with operator.down():
            requests = [
                task for pod in victims for task in await open_requests(space, pod, tokens=160)
            ]
            await space.kubectl("delete", "pod", victims[0], "--wait=false")
            await space.evict(victims[1])
            draining = asyncio.create_task(drain_node(space, NODE_2))
            await space.until(
                lambda: all(space.all_pods[p]["status"]["phase"] != "Running" for p in victims)
            )
        await draining
        await gone(space, *victims)
    assert (await faults(requests), a.faults, b.faults, c.faults) == ([], [], [], [])
    assert len(space.events("GPUReleased")) == 3
