"""Load alone sizes a deployment."""

import asyncio
import json
import ssl
import time

import aiohttp
import pytest

from e2e.harness import operator
from e2e.harness.kubectl import KubectlError, kubectl
from e2e.harness.load import complete_once, load
from e2e.harness.objects import ELASTIC, hpa, simulating

MODES = {"replicated": ({}, 1), "elastic": ({"elastic": ELASTIC}, 2)}
METRICS = "/apis/custom.metrics.k8s.io/v1beta2/namespaces"


@pytest.mark.parametrize("mode", MODES)
async def test_a_stock_hpa_scales_up_and_down(space, mode):
    fields, least = MODES[mode]
    await space.deploy("llm", replicas=least, **fields)
    await space.settled("llm", least)
    await space.apply(hpa("llm", least, most=4, per_rank=4, per_pod=mode == "elastic"))
    url = await space.url("llm")
    async with load(url, clients=2) as steady:
        async with load(url, clients=14) as burst:
            await space.settled("llm", 4)
        await space.settled("llm", least)
    assert (steady.faults, burst.faults) == ([], [])
    assert space.departures.out_of_order() == {}


@pytest.mark.parametrize("mode", [pytest.param("replicated", marks=pytest.mark.core), "elastic"])
@pytest.mark.alone
async def test_a_burst_goes_straight_to_its_size_and_comes_back_down(space, mode, figure):
    fields, least = MODES[mode]
    policy = {
        "minReplicas": least,
        "maxReplicas": 8,
        "targetConcurrency": 8,
        "stabilizationSeconds": 5,
    }
    await space.deploy("llm", autoscaling=policy, **fields)
    await space.settled("llm", least)
    url = await space.url("llm")
    async with load(url, clients=2) as steady:
        async with load(url, clients=28) as burst:
            began = time.monotonic()
            await space.until(lambda: space.size("llm") == 4, seconds=3)
            figure("seconds from the burst to spec.replicas", time.monotonic() - began)
            await space.settled("llm", 4)
        await space.settled("llm", least)
    assert (steady.faults, burst.faults) == ([], [])
    decisions = space.deployments["llm"]["status"]["autoscaling"]["decisions"]
    assert max(each["toReplicas"] for each in decisions) == 4
    assert "requests in flight" in space.events("ScaledUp")[-1]
    assert "was enough for 5 s" in space.events("ScaledDown")[-1]


@pytest.mark.alone
async def test_new_pods_get_their_share_of_keep_alive_clients(space, figure):
    await space.deploy("llm")
    await space.settled("llm", 1)
    async with load(await space.url("llm"), clients=64, tokens=(60, 100)) as tally:
        await asyncio.sleep(1)
        await space.scale("llm", 4)
        began = time.monotonic()
        await space.settled("llm", 4)
        while max(loads := list((await space.requests_by_pod("llm")).values())) > 2 * 64 / 4:
            assert time.monotonic() - began < 30, loads
            await asyncio.sleep(0.5)
        figure(
            "seconds from 1 -> 4 until no pod has twice its share", took := time.monotonic() - began
        )
        assert took < 30
    assert (tally.faults, sum(loads) > 48) == ([], True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.alone
async def test_it_sleeps_wakes_and_loses_nothing_at_either_hand_over(space, mode, figure):
    fields, least = MODES[mode]
    await space.deploy(
        "llm", autoscaling={"minReplicas": 0, "maxReplicas": 4, "idleSeconds": 3}, **fields
    )
    await space.settled("llm", 0)
    assert (space.condition("llm", "Ready")["reason"], space.pods("llm")) == ("Sleeping", {})
    url = await space.url("llm")
    for path in ("/health", "/metrics", "/v1/models"):
        async with aiohttp.request("GET", url + path) as reply:
            assert reply.status == 200
    await asyncio.sleep(1.5)
    assert space.size("llm") == 0

    async with load(url, clients=4) as waking:
        began = time.monotonic()
        await space.until(lambda: space.size("llm"), seconds=1)
        figure("seconds from a request to spec.replicas", time.monotonic() - began)
        await space.settled("llm", least)
        await asyncio.sleep(3)
    assert (waking.faults, waking.sent > 4) == ([], True)

    # One request at each stage of falling asleep.
    for delay in (0, 0.7, 2.5, 4):
        await space.until(lambda: space.size("llm") == 0)
        await asyncio.sleep(delay)
        assert (await complete_once(url, tokens=20)).fault is None, delay


async def test_it_stands_down_for_an_hpa(space):
    await space.deploy("llm", autoscaling={"maxReplicas": 1})
    await space.apply(hpa("llm", 2, most=2, per_rank=4))
    await space.until(lambda: space.condition("llm", "Autoscaling").get("reason") == "HPAInCharge")
    await space.settled("llm", 2)
    await space.kubectl("delete", "hpa", "llm")
    await space.settled("llm", 1)


async def test_the_metrics_api_has_no_value_rather_than_zero(space):
    await space.deploy("llm", engine=simulating(load_seconds=600))
    await space.until(lambda: space.pods("llm"))
    for subject in ("llmdeployments.llmscaler.dev/llm", "pods/*"):
        with pytest.raises(KubectlError, match="no value for llmscaler_requests_in_flight"):
            await kubectl(
                "get", "--raw", f"{METRICS}/{space.name}/{subject}/llmscaler_requests_in_flight"
            )


@pytest.mark.skipif(not operator.PKI.exists(), reason="needs a native cluster's certificates")
async def test_every_replica_answers_the_front_proxy_and_nobody_else(space):
    await space.deploy("llm")
    await space.settled("llm", 1)
    path = f"{METRICS}/{space.name}/llmdeployments.llmscaler.dev/llm/llmscaler_requests_in_flight"
    replicas = await operator.pods()
    assert len(replicas) == 2
    for pod in replicas:
        url = f"https://{pod['status']['podIP']}:10250{path}"
        async with aiohttp.ClientSession() as session:
            async with session.get(url, ssl=operator.client_tls("front-proxy-client")) as reply:
                assert json.loads(await reply.text())["items"][0]["value"] == "0m"
            for stranger in (None, "apiserver-kubelet-client"):
                with pytest.raises((aiohttp.ClientError, ssl.SSLError)):
                    await session.get(url, ssl=operator.client_tls(stranger))


@pytest.mark.alone
async def test_the_window_survives_the_operator(space):
    await space.deploy(
        "llm", replicas=2, autoscaling={"maxReplicas": 4, "stabilizationSeconds": 45}
    )
    await space.settled("llm", 2)
    [low] = space.deployments["llm"]["status"]["autoscaling"]["lows"]
    async with operator.down():
        assert space.size("llm") == 2
    await space.settled("llm", 1)
    windows = {
        each["since"] for s in space.statuses for each in s.get("autoscaling", {}).get("lows", [])
    }
    assert windows == {low["since"]}
    assert len(space.events("ScaledDown")) == 1


@pytest.mark.alone
async def test_of_two_operators_one_acts_and_the_other_takes_over(space):
    await space.deploy("llm", autoscaling={"minReplicas": 0, "maxReplicas": 2, "idleSeconds": 3})
    await space.settled("llm", 0)
    url = await space.url("llm")
    holder = await kubectl(
        *operator.SCOPE, "get", "lease/llmscaler", "-o=jsonpath={.spec.holderIdentity}"
    )
    await kubectl(*operator.SCOPE, "delete", "pod", holder.partition("_")[0])
    await asyncio.sleep(3)
    assert (await complete_once(url, tokens=2)).fault is None
    await space.settled("llm", 0)
    decisions = space.deployments["llm"]["status"]["autoscaling"]["decisions"]
    assert [each["toReplicas"] for each in decisions] == [0, 1, 0]
