"""Every way in which a pod can leave."""

import asyncio
import json
import time

import pytest

from e2e.harness import operator
from e2e.harness.kubectl import KubectlError, kubectl
from e2e.harness.load import load
from e2e.harness.objects import ELASTIC, simulating
from e2e.scenarios.nodes import NODE_1, NODE_2
from e2e.scenarios.steps import faults, is_ready, open_requests, pod_url, progress_of, serving

SCHEDULABLE = {"unschedulable": None, "taints": None}


async def gone(space, *pods):
    await space.until(lambda: not set(pods) & set(space.all_pods), f"{pods} to go")


async def evict_when_allowed(space, pod):
    """The budget's status lags behind the pods' readiness."""
    await space.kubectl("wait", "pdb/llm", "--for=jsonpath={.status.disruptionsAllowed}=1")
    await space.evict(pod)


async def drain_node(space, node, *options):
    ours = f"--pod-selector=scenario={space.name}"
    await kubectl("drain", node, ours, "--delete-emptydir-data", "--timeout=120s", *options)


def labelled(space):
    return {"metadata": {"labels": {"scenario": space.name}}}


def taint(key):
    return {"taints": [{"key": key, "effect": "NoSchedule"}]}


async def set_nodes(spec, *nodes):
    await kubectl("patch", "nodes", *nodes, "--patch", json.dumps({"spec": spec}))


@pytest.fixture
async def _nodes_restored():
    yield
    await set_nodes(SCHEDULABLE, NODE_1, NODE_2)


@pytest.mark.core
async def test_deleting_the_only_pod_loses_nothing(space):
    url = await serving(space)
    [pod] = space.pods("llm")
    async with load(url) as tally:
        await space.kubectl("delete", "pod", pod)
        await space.settled("llm", 1)
    assert (tally.faults, len(space.events("GPUReleased"))) == ([], 1)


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


@pytest.mark.parametrize("what", ["background", "foreground", "namespace"])
async def test_on_deletion_open_requests_finish_and_everything_goes(space, what):
    # The namespace controller sleeps for half of the pods' grace period between its passes.
    brief = {
        "drain": {"timeoutSeconds": 25, "stopSeconds": 10},
        "gpu": {"release": {"timeoutSeconds": 5}},
    }
    url = await serving(space, 2, **brief, **({} if what == "background" else {"elastic": ELASTIC}))
    async with load(url, tokens=[200]) as tally:
        await asyncio.sleep(1)
        if what == "namespace":
            await kubectl("delete", "namespace", space.name, "--wait=false")
        else:
            await space.kubectl("delete", "llm", "llm", f"--cascade={what}", "--wait=false")
    assert (tally.sent, tally.faults) == (6, [])
    await space.until(lambda: not space.all_pods and not space.deployments)
    async with asyncio.timeout(150):
        while await space.kubectl("get", "services,poddisruptionbudgets,secrets", "--output=name"):
            await asyncio.sleep(0.5)
    if what == "namespace":
        await kubectl("wait", "--for=delete", "namespace", space.name, "--timeout=180s")


async def test_the_idle_pod_goes_first_and_a_long_reply_outlasts_the_usual_grace(space):
    await serving(space, 2)
    idle, busy = space.pods("llm")
    requests = await open_requests(space, busy, tokens=20 * 45)
    await asyncio.sleep(1)
    await space.scale("llm", 1)
    await space.settled("llm", 1)
    assert space.departures.gone() == [idle]
    await space.scale("llm", 0)
    assert await faults(requests) == []
    await space.settled("llm", 0)


async def test_a_drain_ends_at_its_deadline_and_says_what_it_cut_and_why(space):
    await serving(space, drain={"timeoutSeconds": 16})
    [pod] = space.pods("llm")
    too_long = await open_requests(space, pod, tokens=2000, count=3)
    await space.scale("llm", 0)
    await space.until(lambda: progress_of(space.all_pods[pod])["intent"]["draining"])
    async with load(pod_url(space, pod), clients=1, tokens=[2]) as past_the_service:
        await asyncio.sleep(12)
    assert (len(await faults(too_long)), past_the_service.faults) == (3, [])
    await space.settled("llm", 0)
    assert space.events("RequestsCut") == [
        f"{pod}: the drain reached its deadline; 3 requests were cut"
    ]
    assert "traffic was still arriving" in space.events("Drained")[0]


async def test_min_seconds_keeps_a_pod_after_its_last_reply(space):
    await serving(space, drain={"minSeconds": 8})
    requests = await open_requests(space, *space.pods("llm"), tokens=80)
    await space.scale("llm", 0)
    assert await faults(requests) == []
    replied = time.monotonic()
    await space.until(lambda: space.events("Drained"))
    assert time.monotonic() - replied > 7.5


@pytest.mark.parametrize(
    ("fault", "stop_seconds", "at_least"),
    [({"load_seconds": 600}, 120, 0), ({}, 5, 5)],
    ids=["still loading", "hangs on exit"],
)
async def test_an_engine_that_ignores_sigterm_does_not_cost_the_grace_period(
    space, figure, fault, stop_seconds, at_least
):
    engine = simulating(hang_on_exit=1, release_seconds=600, **fault)
    await space.deploy("llm", engine=engine, drain={"stopSeconds": stop_seconds})
    [pod] = await space.until(lambda: space.pods("llm"))
    if fault:
        await space.until(lambda: space.all_pods[pod]["status"]["phase"] == "Running")
        await asyncio.sleep(2)
    else:
        await space.settled("llm", 1)
    began = time.monotonic()
    await space.scale("llm", 0)
    await gone(space, pod)
    figure("seconds until the pod is gone", took := time.monotonic() - began)
    assert at_least <= took < at_least + 25
    assert len(space.events("GPUReleased")) == 1


async def test_a_pod_goes_at_once_at_whatever_moment_of_its_start_it_is_deleted(space):
    await space.deploy("llm", engine=simulating(load_seconds=600))
    deleted = []
    for delay in (0, 0.4, 0.8, 1.2, 1.6, 2, 2.5, 3, 3.5):
        [pod] = await space.until(lambda: set(space.pods("llm")) - set(deleted))
        await asyncio.sleep(delay)
        await space.kubectl("delete", "pod", pod, "--wait=false")
        deleted.append(pod)
    await space.until(lambda: not set(deleted) & set(space.all_pods), seconds=60)
    assert space.events("GPULeaked") == []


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
