"""Engines that are dead behind a live API, engines that only seem so, and why a start stalls."""

import asyncio
import signal
import time
from datetime import datetime

import aiohttp
import pytest

from e2e.harness.departures import condition, gate_is_open
from e2e.harness.load import complete_once, load
from e2e.harness.namespace import identity
from e2e.harness.objects import on_node, simulating
from e2e.scenarios.nodes import NODE_1
from e2e.scenarios.steps import faults, open_requests, pod_url, serving, stalled

RANK = "e2e.sim.rank"


@pytest.mark.parametrize("open_count", [0, 3], ids=["idle", "busy"])
async def test_a_frozen_engine_leaves_within_30_s_and_is_replaced(space, figure, open_count):
    await serving(space, 2, health={"unresponsiveSeconds": 40})
    frozen, healthy = space.pods("llm")
    doomed = await open_requests(space, frozen, tokens=2000, count=open_count)
    async with load(pod_url(space, healthy), clients=1) as tally:
        await space.signal_process(frozen, RANK, signal.SIGSTOP)
        began = time.monotonic()
        async with aiohttp.request("GET", f"{pod_url(space, frozen)}/health") as reply:
            assert reply.status == 200
        await space.until(lambda: not gate_is_open(space.all_pods[frozen]), seconds=30)
        figure("seconds until a frozen engine left rotation", time.monotonic() - began)
        await space.until(lambda: space.events("Draining"))
        assert time.monotonic() - began >= 39
        await space.until(lambda: frozen not in space.all_pods)
        await space.settled("llm", 2)
    assert (tally.faults, len(await faults(doomed))) == ([], open_count)
    assert space.departures.gone() == [frozen]
    assert "unresponsive" in space.events("Draining")[0]
    assert len(space.events("GPUReleased")) == 1


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_pause_of_35_s_costs_no_reply_and_no_pod(space, replicas):
    url = await serving(space, replicas)
    paused, before = min(space.pods("llm")), [identity(pod) for pod in space.pods("llm").values()]
    requests = await open_requests(space, paused, tokens=200)
    async with load(url, clients=2) as tally:
        await space.signal_process(paused, RANK, signal.SIGSTOP)
        await asyncio.sleep(35)
        assert gate_is_open(space.all_pods[paused]) == (replicas == 1)
        assert space.condition("llm", "Reconciling")["reason"] == "EngineUnresponsive"
        await space.signal_process(paused, RANK, signal.SIGCONT)
        assert await faults(requests) == []
        await space.settled("llm", replicas, seconds=15)
    assert (tally.faults, space.events("Draining")) == ([], [])
    assert [identity(pod) for pod in space.pods("llm").values()] == before


async def test_a_long_prefill_that_starves_the_probe_is_not_taken_for_death(space):
    await serving(
        space, engine={"args": ["--max-num-seqs=1"], **simulating(prefill_seconds_per_token=0.02)}
    )
    [(name, pod)] = space.pods("llm").items()
    began = time.monotonic()
    reply = await complete_once(pod_url(space, name), tokens=5, prompt=f"{'x' * 49} " * 2000)
    assert (reply.fault, time.monotonic() - began > 40) == (None, True)
    assert (identity(space.all_pods[name]), space.events("Draining")) == (identity(pod), [])


async def test_a_fault_on_all_pods_at_once_removes_none_and_shrinks_nothing(space):
    await serving(space, 3)
    pods = list(space.pods("llm"))
    requests = [task for pod in pods for task in await open_requests(space, pod, tokens=200)]
    await asyncio.gather(*(space.signal_process(pod, RANK, signal.SIGSTOP) for pod in pods))
    await space.until(lambda: "3 engines" in space.condition("llm", "Stalled")["message"])
    await space.change("llm", autoscaling={"maxReplicas": 8, "stabilizationSeconds": 0})
    await asyncio.sleep(10)
    assert all(gate_is_open(space.all_pods[pod]) for pod in pods)
    assert (space.size("llm"), space.condition("llm", "Autoscaling")["reason"]) == (
        3,
        "MissingData",
    )
    await space.change("llm", autoscaling=None)
    await asyncio.gather(*(space.signal_process(pod, RANK, signal.SIGCONT) for pod in pods))
    assert await faults(requests) == []
    await space.settled("llm", 3)
    assert space.events("Draining") == []


async def test_after_a_crash_the_gate_waits_for_a_new_inference(space):
    await serving(space)
    [pod] = space.pods("llm")
    await space.signal_process(pod, RANK, signal.SIGKILL)
    await space.until(lambda: not gate_is_open(space.all_pods[pod]))
    await space.settled("llm", 1)
    assert space.all_pods[pod]["status"]["containerStatuses"][0]["restartCount"] == 1


@pytest.mark.parametrize("probe", ["generate", "embed"])
async def test_the_probe_sends_the_key_finds_the_served_name_and_is_no_demand(space, probe):
    await space.kubectl("create", "secret", "generic", "key", "--from-literal=key=sesame")
    engine = {
        "apiKeySecretRef": {"name": "key", "key": "key"},
        "args": ["--served-model-name=other"],
    }
    policy = {"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 16}
    url = await serving(space, engine=engine, health={"probe": probe}, autoscaling=policy)
    async with aiohttp.request("GET", f"{url}/v1/models") as reply:
        assert reply.status == 401
    await space.settled("llm", 0)
    assert "unresponsive" not in "".join(space.events("Draining"))


async def test_stalled_names_its_cause(space):
    await space.deploy(
        "failing", engine=simulating(fail_completions=1), health={"startupTimeoutSeconds": 20}
    )
    await space.deploy("unplaced", podTemplate=on_node("nowhere"))
    await space.deploy("rejected", podTemplate={"spec": {"priorityClassName": "missing"}})
    gate = {"name": "example.com/admission"}
    await space.deploy("gated", podTemplate={"spec": {"schedulingGates": [gate]}})
    await stalled(space, "SchedulingGated", "gated")
    assert "no PriorityClass with name missing" in await stalled(space, "PodRejected", "rejected")
    assert "didn't match Pod's node affinity" in await stalled(space, "Unschedulable", "unplaced")
    await stalled(space, "StartupTimeout", "failing")
    await space.until(
        lambda: "/v1/completions answered 500" in space.condition("failing", "Stalled")["message"]
    )
    [pod] = space.pods("failing").values()
    assert condition(pod, "llmscaler.dev/serving") == {}


async def test_pods_that_the_kubelet_refuses_are_replaced_with_back_off(space):
    await space.deploy("llm", gpu={"perRank": 17}, podTemplate={"spec": {"nodeName": NODE_1}})
    assert "nvidia.com/gpu" in await stalled(space, "ReplacementBackOff")
    await space.until(lambda: len(space.deployments["llm"]["status"]["recentFailures"]) >= 3)
    failures = space.deployments["llm"]["status"]["recentFailures"]
    _, second, third = (datetime.fromisoformat(each["time"]) for each in failures[:3])
    assert (third - second).total_seconds() >= 10
