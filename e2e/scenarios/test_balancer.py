"""Requests wait where any engine can take them, and the balancer is no new weak point."""

import asyncio
import json
import time
from collections import Counter

import aiohttp
import pytest

from e2e.harness import operator
from e2e.harness.kubectl import KubectlError, kubectl
from e2e.harness.load import complete_once, load
from e2e.harness.namespace import identity
from e2e.harness.objects import ELASTIC, hpa, simulating
from e2e.scenarios.steps import address_of, balancers, faults, gone, is_ready, serving, stalled

FOUR_SLOTS = {"args": ["--max-num-seqs=4"]}
METRICS = "/apis/custom.metrics.k8s.io/v1beta2/namespaces"


def in_service(space):
    pods = space.all_pods.items()
    return {name for name, pod in pods if "llmscaler.dev/service" in pod["metadata"]["labels"]}


def engines(space):
    return {name: identity(pod) for name, pod in space.pods("llm").items()}


def burst(url, count, tokens):
    return [asyncio.create_task(complete_once(url, tokens)) for _ in range(count)]


async def get(url, **headers):
    async with aiohttp.request("GET", url, headers=headers) as reply:
        return await reply.text()


async def replies_by_pod(space):
    counts = Counter()
    for pod in space.pods("llm"):
        page = await get(f"http://{address_of(space, pod)}:8100/metrics")
        lines = (line for line in page.splitlines() if line.startswith("llmscaler_replies_total"))
        counts[pod] = sum(float(line.split()[-1]) for line in lines)
    return counts


async def long_reply_through(space, pod, tokens):
    """Returns once that balancer has passed it on."""
    ip = address_of(space, pod)
    before = json.loads(await get(f"http://{ip}:8100/state"))["load"]["inFlight"]
    request = asyncio.create_task(complete_once(f"http://{ip}:8000", tokens))
    async with asyncio.timeout(10):
        while json.loads(await get(f"http://{ip}:8100/state"))["load"]["inFlight"] <= before:
            await asyncio.sleep(0.05)
    return request


async def test_pods_that_start_slowly_take_the_backlog(space):
    engine = FOUR_SLOTS | simulating(load_seconds=8)
    url = await serving(space, engine=engine, balancer={})
    assert in_service(space) == set(balancers(space))
    [first] = space.pods("llm")
    requests = burst(url, 48, tokens=200)
    await space.scale("llm", 4)
    assert await faults(requests) == []
    served = await replies_by_pod(space)
    assert (len(served), min(served.values()) >= 4, served[first] <= 28) == (4, True, True), served


async def test_turning_it_on_and_off_and_replacing_it_loses_nothing_and_restarts_no_engine(space):
    url = await serving(space, 2)
    before = engines(space)
    async with load(url) as tally:
        await space.change("llm", balancer={})
        await space.settled("llm", 2)
        first = set(balancers(space))
        assert (in_service(space), len(first)) == (first, 2)
        long = [await long_reply_through(space, pod, tokens=500) for pod in first]
        template = {"metadata": {"labels": {"new": "yes"}}}
        await space.change("llm", balancer={"replicas": 3, "podTemplate": template})
        await space.until(lambda: len(in_service(space) - first) == len(in_service(space)) == 3)
        assert not any(each.done() for each in long)
        await space.change("llm", balancer=None)
        await space.until(lambda: not balancers(space))
        await space.settled("llm", 2)
    assert tally.faults + await faults(long) == []
    assert (engines(space), in_service(space)) == (before, set(before))
    assert "balancer" not in await space.kubectl("get", "pdb", "--output=name")


async def test_an_evicted_balancer_finishes_its_replies_and_the_other_cannot_be_evicted(space):
    url = await serving(space, balancer={}, drain={"timeoutSeconds": 5})
    one, other = balancers(space)
    await space.kubectl("wait", "pdb/llm.balancer", "--for=jsonpath={.status.disruptionsAllowed}=1")
    long = await long_reply_through(space, one, tokens=400)
    async with load(url) as tally:
        await space.evict(one)
        with pytest.raises(KubectlError, match="disruption budget"):
            await space.evict(other)
        await gone(space, one)
        await space.settled("llm", 1)
    assert tally.faults + await faults([long]) == []


async def test_a_balancer_that_cannot_start_leaves_the_engines_in_the_service(space):
    template = {"spec": {"containers": [{"name": "balancer", "image": "localhost/missing:1"}]}}
    url = await serving(space)
    async with load(url, clients=2) as tally:
        await space.change("llm", balancer={"podTemplate": template})
        assert "balancer" in await stalled(space, "ImagePull")
    assert (tally.faults, in_service(space)) == ([], set(space.pods("llm")))


async def test_an_elastic_engine_resizes_and_rolls_behind_it(space):
    url = await serving(space, 2, elastic=ELASTIC, balancer={"replicas": 1})
    before = set(balancers(space))
    async with load(url) as tally:
        for size in (3, 2):
            await space.scale("llm", size)
            await space.settled("llm", size)
        await space.change("llm", engine={"args": ["--max-model-len=4096"]})
        await space.settled("llm", 2)
    assert (tally.faults, set(balancers(space))) == ([], before)


async def test_an_hpa_sees_the_queue_once(space):
    url = await serving(space, engine=FOUR_SLOTS, balancer={})
    requests = burst(url, 24, tokens=300)
    await asyncio.sleep(4)
    for subject in ("llmdeployments.llmscaler.dev/llm", "pods/*"):
        path = f"{METRICS}/{space.name}/{subject}/llmscaler_requests_in_flight"
        items = json.loads(await kubectl("get", "--raw", path))["items"]
        assert [each["value"] for each in items] == ["24000m"]
    assert sum((await space.requests_by_pod("llm")).values()) <= 12
    await space.apply(hpa("llm", 1, most=3, per_rank=8))
    await space.until(lambda: space.size("llm") == 3)
    assert await faults(requests) == []


@pytest.mark.parametrize("balancer", [None, {}], ids=["activator", "balancer"])
@pytest.mark.alone
async def test_a_burst_that_wakes_three_pods_is_shared_and_asleep_the_models_stay(
    space, balancer, figure
):
    policy = {"minReplicas": 0, "maxReplicas": 3, "targetConcurrency": 4, "idleSeconds": 5}
    engine = {"args": ["--max-num-seqs=4", "--served-model-name", "sim", "alias"]}
    url = await serving(space, 0, autoscaling=policy, engine=engine, balancer=balancer)

    async def models():
        cards = json.loads(await get(f"{url}/v1/models"))["data"]
        return [(card["id"], card.get("max_model_len")) for card in cards]

    assert await models() == [("sim", None), ("alias", None)]
    began = time.monotonic()
    assert await faults(burst(url, 24, tokens=200)) == []
    figure("seconds until the last reply", time.monotonic() - began)
    served, awake = await replies_by_pod(space), await models()
    assert (len(served), min(served.values()) >= 4, max(served.values()) <= 12) == (3, True, True)
    await space.settled("llm", 0)
    assert space.condition("llm", "Ready")["reason"] == "Sleeping"
    assert (await models(), awake[1][1] > 0) == (awake, True)
    assert any("activator" in name for name in space.pods_seen) == (balancer is None)


async def test_a_wrong_key_wakes_nothing(space):
    await space.kubectl("create", "secret", "generic", "keys", "--from-literal=key=right")
    engine = {"apiKeySecretRef": {"name": "keys", "key": "key"}}
    policy = {"minReplicas": 0, "maxReplicas": 1}
    url = await serving(space, 0, engine=engine, autoscaling=policy, balancer={"replicas": 1})

    async def status(key):
        headers, body = {"Authorization": f"Bearer {key}"}, {"prompt": "a"}
        async with aiohttp.request(
            "POST", f"{url}/v1/completions", json=body, headers=headers
        ) as r:
            return r.status

    assert await status("wrong") == 401
    await asyncio.sleep(2)
    assert space.size("llm") == 0
    assert [await status("right"), await status("wrong")] == [200, 401]


@pytest.mark.alone
async def test_with_the_operator_down_it_drops_a_dead_engine_and_survives_a_restart(space):
    url = await serving(space, 2, balancer={})
    assert len({pod["spec"]["nodeName"] for pod in balancers(space).values()}) == 2
    dead, front = next(iter(space.pods("llm"))), next(iter(balancers(space)))
    before = identity(space.all_pods[front])
    async with operator.down():
        await space.kubectl("delete", "pod", dead, "--grace-period=1", "--wait=false")
        await space.signal_process(front, "llmscaler", 9, container="balancer")
        await space.until(
            lambda: identity(pod := space.all_pods[front]) != before and is_ready(pod)
        )
        await asyncio.sleep(2)
        direct = burst(f"http://{address_of(space, front)}:8000", 6, tokens=20)
        assert await faults(direct + burst(url, 6, tokens=20)) == []
    await space.settled("llm", 2)
