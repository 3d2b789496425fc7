"""Pods that are deleted or scaled away, and those that the kubelet ends."""

import asyncio
import time

import pytest

from e2e.harness.endpoints import Endpoints
from e2e.harness.kubectl import kubectl
from e2e.harness.load import load
from e2e.harness.objects import ELASTIC, simulating
from e2e.scenarios.steps import (
    ENDED_BY_THE_KUBELET,
    address_of,
    faults,
    gone,
    open_requests,
    patch_pods,
    pod_url,
    progress_of,
    serving,
)


@pytest.mark.core
async def test_deleting_the_only_pod_loses_nothing(space):
    url = await serving(space)
    [pod] = space.pods("llm")
    async with load(url) as tally:
        await space.kubectl("delete", "pod", pod)
        await space.settled("llm", 1)
    assert (tally.faults, len(space.events("GPUReleased"))) == ([], 1)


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
    kinds = "services,poddisruptionbudgets,secrets,controllerrevisions"
    async with asyncio.timeout(150):
        while await space.kubectl("get", kinds, "--output=name"):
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


async def test_a_pod_that_the_kubelet_ends_leaves_the_service_at_once(space, figure):
    url = await serving(space, 2, engine=simulating(load_seconds=5))
    victim = min(space.pods("llm"))
    address = address_of(space, victim)
    async with Endpoints.follow(space, "llm") as endpoints, load(url, clients=12) as tally:
        requests = await open_requests(space, victim, tokens=20 * 20)
        await patch_pods(space, ENDED_BY_THE_KUBELET, victim)
        await space.until(lambda: space.events("DeadlineExceeded"))
        began = time.monotonic()
        await space.until(lambda: address not in endpoints.listed, "it to leave the slice", 5)
        figure("seconds until it left the EndpointSlice", time.monotonic() - began)
        assert not any(request.done() for request in requests)
        await gone(space, victim)
        await space.settled("llm", 2)
    figure("requests, none lost", tally.sent)
    assert (await faults(requests), tally.faults) == ([], [])


@pytest.mark.parametrize(
    ("drain", "options"),
    [({}, ["--grace-period=30"]), ({"noticeSeconds": 30}, [])],
    ids=["short grace", "spot notice"],
)
async def test_a_last_replica_with_30_s_left_refuses_what_it_could_not_finish(
    space, figure, drain, options
):
    source = {"configMapKeyRef": {"name": "timings", "key": "load", "optional": True}}
    engine = {"env": [{"name": "SIM_LOAD_SECONDS", "valueFrom": source}]}
    url = await serving(space, engine=engine, drain=drain)
    [pod] = space.pods("llm")
    # Its replacement is on its way, and comes too late.
    await space.kubectl("create", "configmap", "timings", "--from-literal=load=600")
    async with load(url, tokens=(40, 100)) as tally:
        await space.kubectl("delete", "pod", pod, "--wait=false", *options)
        began = time.monotonic()
        await space.until(lambda: pod not in space.all_pods, "the pod to go", seconds=60)
    served_for = max(reply.ended for reply in tally.replies if not reply.fault) - began
    figure("seconds until its last reply", served_for)
    assert 10 < served_for < 27
    assert {fault.split()[0] for fault in tally.faults} == {"ClientConnectorError"}
    assert (space.events("RequestsCut"), len(space.events("GPUReleased"))) == ([], 1)


async def test_a_reply_that_outlasts_a_short_grace_is_cut_in_time_and_reported(space):
    await serving(space, 2)
    pod = min(space.pods("llm"))
    too_long = await open_requests(space, pod, tokens=2000)
    await space.kubectl("delete", "pod", pod, "--wait=false", "--grace-period=30")
    began = time.monotonic()
    assert len(await faults(too_long)) == 2
    assert 20 < time.monotonic() - began < 35
    await space.settled("llm", 2)
    [message] = space.events("RequestsCut")
    assert "2 requests were cut" in message
