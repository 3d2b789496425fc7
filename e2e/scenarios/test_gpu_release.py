"""Verdicts. These dirty GPUs that any pod could be given, so each runs alone."""

import asyncio
import json
import os
import re
import time

import pytest

from e2e.harness import operator
from e2e.harness.kubectl import kubectl, tool
from e2e.harness.objects import node_tool, on_node
from e2e.scenarios.nodes import NODE_1, NODE_2
from e2e.scenarios.steps import device_of, is_ready, serving, share_memory, stalled

pytestmark = pytest.mark.alone


async def leak_behind(space, name, seconds=600):
    [pod] = space.pods(name)
    device = await space.until(lambda: device_of(space.all_pods[pod]))
    await share_memory(
        space, f"cache-{name}", space.all_pods[pod]["spec"]["nodeName"], device, seconds
    )
    return pod, device


async def leak_taints():
    nodes = json.loads(await kubectl("get", "nodes", "--output=json"))["items"]
    return [node["metadata"]["name"] for node in nodes if "gpu-leak" in json.dumps(node["spec"])]


def restarts(pods):
    return sum(
        each["restartCount"] for pod in pods for each in pod["status"].get("containerStatuses", [])
    )


def plain_deployment(node):
    container = {
        "name": "engine",
        "image": os.environ["SIM_IMAGE"],
        "command": ["vllm", "serve", "sim"],
        "resources": {"limits": {"nvidia.com/gpu": 1}},
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1},
    }
    labels = {"app": "plain"}
    template = {
        "metadata": {"labels": labels},
        "spec": on_node(node)["spec"] | {"containers": [container]},
    }
    spec = {"selector": {"matchLabels": labels}, "template": template}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "plain"},
        "spec": spec,
    }


async def test_a_successor_waits_for_slow_memory_where_a_plain_deployments_crashes(space, figure):
    def plain():
        return {name: pod for name, pod in space.all_pods.items() if name.startswith("plain")}

    await space.apply(
        *(node_tool(f"others-{n}", n, "sleep", "infinity", gpus=15) for n in (NODE_1, NODE_2))
    )
    await space.apply(plain_deployment(NODE_1))
    await serving(space, podTemplate=on_node(NODE_2))
    [theirs] = await space.until(lambda: [name for name, pod in plain().items() if is_ready(pod)])
    their_device = await space.kubectl("exec", theirs, "--", "printenv", "NVIDIA_VISIBLE_DEVICES")
    await share_memory(space, "cache-plain", NODE_1, their_device.strip(), 20)
    ours, _ = await leak_behind(space, "llm", 20)

    deleted = time.monotonic()
    await space.kubectl("delete", "pod", ours, theirs, "--wait=false")
    await space.until(lambda: space.events("EngineStopped"))
    stopped = time.monotonic()
    await space.until(
        lambda: [
            pod
            for name, pod in space.pods("llm").items()
            if name != ours and pod["spec"].get("nodeName")
        ]
    )
    figure("seconds for which the successor was kept off the GPU", time.monotonic() - stopped)
    # From the deletion, which is certain to come before the engine's exit. Its event may be late.
    assert time.monotonic() - deleted > 20
    await space.settled("llm", 1)
    assert len(space.events("GPUReleased")) == 1
    assert restarts(space.pods("llm").values()) == 0
    await space.until(lambda: restarts(plain().values()), "the plain successor to have crashed")


async def test_a_leak_is_named_taints_up_to_the_cap_and_clears_by_itself(space):
    gpu = {"release": {"timeoutSeconds": 4, "onLeak": "Taint"}}
    await asyncio.gather(
        serving(space, name="first", gpu=gpu, podTemplate=on_node(NODE_1)),
        serving(space, name="second", gpu=gpu, podTemplate=on_node(NODE_2)),
    )
    (pod, device), _ = await asyncio.gather(
        leak_behind(space, "first"), leak_behind(space, "second")
    )
    holder = space.all_pods["cache-first"]["metadata"]["uid"]
    await space.scale("first", 0)
    await space.until(lambda: space.events("GPULeaked"))
    await space.scale("second", 0)
    await space.settled("first", 0)
    await space.settled("second", 0)

    first, second = space.events("GPULeaked")
    [metric] = (
        line
        for line in (await operator.metrics()).splitlines()
        if line.startswith("llmscaler_gpu_leaked_mib") and 'llmdeployment="first"' in line
    )
    released = space.condition("first", "GPUsReleased")
    for account in (first, released["message"], metric):
        assert all(fact in account for fact in (NODE_1, device, "753", holder)), account
    assert (released["status"], first.startswith(pod), first.endswith("the node is tainted")) == (
        "False",
        True,
        True,
    )
    assert second.endswith("which is leakTaint.maxNodes")
    assert await leak_taints() == [NODE_1]
    assert is_ready(space.all_pods["cache-first"]), "nothing outside our own pods is killed"

    # The taint must lift even though its deployment is gone.
    await space.kubectl("delete", "llm/first", "pod/cache-first", "pod/cache-second")
    await space.until(lambda: space.condition("second", "GPUsReleased")["reason"] == "LeakFreed")
    async with asyncio.timeout(30):
        while await leak_taints():
            await asyncio.sleep(0.5)
    assert device not in await operator.metrics()


async def test_a_held_pod_says_why_and_an_annotation_lets_it_go(space):
    await serving(space)
    pod, _ = await leak_behind(space, "llm")
    await space.scale("llm", 0)
    await space.until(
        lambda: "Releasing" in json.dumps(space.all_pods[pod]["metadata"]["annotations"])
    )
    for described in (("pod", pod), ("llm", "llm")):
        text = await space.kubectl("describe", *described)
        assert ("releasing its GPUs" in text, "llmscaler.dev/skip-hold" in text) == (True, True)
    await space.kubectl("annotate", "pod", pod, "llmscaler.dev/skip-hold=true")
    await space.settled("llm", 0, seconds=30)
    assert "skip-hold ended the hold" in space.events("GPUUnverified")[0]


async def test_an_engine_on_a_dirty_gpu_is_reported_as_out_of_memory(space):
    await space.apply(node_tool("others", NODE_2, "sleep", "infinity", gpus=15))
    await serving(space, gpu={"release": {"timeoutSeconds": 1}}, podTemplate=on_node(NODE_2))
    pod, _ = await leak_behind(space, "llm")
    await space.kubectl("delete", "pod", pod)
    assert "CUDA out of memory" in await stalled(space, "OutOfMemory")
    assert await leak_taints() == []


async def test_without_the_agent_the_exporter_is_found_and_without_that_nothing_is_claimed(
    space, figure
):
    async with operator.upgraded(rf"nodeAgent.nodeSelector.kubernetes\.io/hostname={NODE_1}"):
        await serving(space, podTemplate=on_node(NODE_2))
        await space.scale("llm", 0)
        await space.settled("llm", 0)
        assert "nothing on the node reports its GPUs" in space.events("GPUUnverified")[0]
        assert space.condition("llm", "GPUsReleased")["status"] == "Unknown"

        exporter = node_tool("dcgm", NODE_2, "sim-gpu", "export", NODE_2)
        exporter["metadata"]["labels"] = {"app": "nvidia-dcgm-exporter"}
        await space.apply(exporter)
        await space.scale("llm", 1)
        await space.settled("llm", 1)
        [pod] = space.pods("llm")
        device = await space.until(lambda: device_of(space.all_pods[pod]))
        await space.scale("llm", 0)
        await space.until(lambda: len(space.events("EngineStopped")) == 2)
        stopped = time.monotonic()
        [released] = await space.until(lambda: space.events("GPUReleased"))
        waited = time.monotonic() - stopped
    figure("seconds from the engine's exit to an exporter's verdict", waited)
    assert (device in released, waited > 25) == (True, True)


async def test_a_vanished_node_is_node_gone_and_its_pod_is_replaced(space):
    await kubectl("cordon", NODE_1)
    try:
        await serving(space)
    finally:
        await kubectl("uncordon", NODE_1)
    node = json.loads(await kubectl("get", "node", NODE_2, "--output=json"))
    await kubectl("delete", "node", NODE_2)
    try:
        await space.until(lambda: space.events("NodeGone"))
        await space.settled("llm", 1)
        assert space.condition("llm", "GPUsReleased")["reason"] == "NodeGone"
    finally:
        # A kubelet registers only when it starts.
        node["metadata"] = {key: node["metadata"][key] for key in ("name", "labels", "annotations")}
        await kubectl("create", "-f", "-", stdin=json.dumps(node))


async def test_a_blind_agent_is_not_ready_says_why_costs_no_hold_and_recovers(space, figure):
    async def agent_is(ready):
        selector = f"--selector={operator.NODE_AGENT}", f"--field-selector=spec.nodeName={NODE_2}"
        condition = f"--for=condition=Ready={ready}"
        await kubectl(*operator.SCOPE, "wait", "pods", *selector, condition, "--timeout=60s")

    await space.apply(node_tool("tool", NODE_2, "sleep", "infinity"))
    await serving(space, 2, podTemplate=on_node(NODE_2))
    move = ("exec", "tool", "--", "mv")
    await space.kubectl(*move, "/run/sim-gpu/lib", "/run/sim-gpu/away")
    try:
        await tool("llmscaler", "doctor")
        await agent_is(ready=False)
        report = " ".join((await tool("llmscaler", "doctor")).split())
        assert re.search(f"warn node {NODE_2} .* Library Not Found.* nodeAgent.preset", report)
        assert re.search(f"ok node {NODE_1} 16 nvidia.com/gpu, read by the node agent", report)
        await space.scale("llm", 1)
        await space.until(lambda: space.events("EngineStopped"))
        stopped = time.monotonic()
        [verdict] = await space.until(lambda: space.events("GPUUnverified"))
        figure("seconds of hold under a blind agent", held := time.monotonic() - stopped)
        assert (held < 5, "its node agent is not ready: NVML failed" in verdict) == (True, True)
    finally:
        await space.kubectl(*move, "/run/sim-gpu/away", "/run/sim-gpu/lib")
    await agent_is(ready=True)
    await space.scale("llm", 0)
    await space.until(lambda: space.events("GPUReleased"))


async def test_a_container_that_outstays_the_engine_does_not_put_off_the_verdict(space):
    stubborn = {"name": "injected", "image": os.environ["SIM_IMAGE"], "command": ["sleep", "900"]}
    await serving(space, podTemplate={"spec": {"containers": [stubborn]}})
    [pod] = space.pods("llm")
    await space.scale("llm", 0)
    await space.until(lambda: space.events("GPUReleased"), seconds=30)
    await space.kubectl("delete", "pod", pod, "--force")
