"""Lost pods are replaced promptly, whatever else is going on."""

import time

import pytest

from e2e.harness.load import load
from e2e.harness.objects import simulating
from e2e.scenarios.steps import (
    CHANGED,
    ENDED_BY_THE_KUBELET,
    gone,
    patch_pods,
    ready_pods,
    serving,
    stalled,
)

OWNED_FLAG = {"spec": {"containers": [{"name": "engine", "args": ["--port=1"]}]}}
# What the kubelet writes. To write it by itself, it needs systemd and a machine that shuts down.
SHUT_DOWN = {
    "status": {
        "phase": "Failed",
        "reason": "Terminated",
        "message": "Pod was terminated in response to imminent node shutdown.",
    }
}


def command_line(pod):
    [engine] = pod["spec"]["containers"]
    return engine["command"] + engine.get("args", [])


@pytest.mark.parametrize("why", ["paused", "invalid"])
async def test_a_lost_pod_is_replaced_as_it_was_while_the_spec_is_not_acted_on(space, figure, why):
    url = await serving(space, engine=simulating(load_seconds=5))
    [(old, pod)] = space.pods("llm").items()
    if why == "paused":
        await space.change("llm", replicas=2, engine=CHANGED, paused=True)
    else:
        await space.change("llm", replicas=2, podTemplate=OWNED_FLAG)
        await stalled(space, "InvalidSpec")
    async with load(url) as tally:
        await space.kubectl("delete", "pod", old, "--wait=false")
        [new] = await space.until(lambda: ready_pods(space) - {old}, "a replacement to serve", 60)
        await gone(space, old)
    figure("requests, none lost", tally.sent)
    assert (tally.faults, space.pods_seen) == ([], {old, new})
    assert command_line(space.all_pods[new]) == command_line(pod)


async def seconds_to_replace_all(space, patch, *options):
    pods, seen = space.pods("llm"), set(space.pods_seen)
    await patch_pods(space, patch, *pods, *options)
    began = time.monotonic()
    await space.until(lambda: len(space.pods_seen - seen) >= len(pods), "their replacements", 15)
    took = time.monotonic() - began
    await gone(space, *pods)
    return took


async def test_pods_that_the_kubelet_ends_together_are_all_replaced_at_once(space, figure):
    await serving(space, 6)
    took = await seconds_to_replace_all(space, ENDED_BY_THE_KUBELET)
    figure("seconds until 6 pods had replacements", took)
    await space.settled("llm", 6)


async def test_one_node_shutdown_after_another_brings_no_back_off(space, figure):
    """On a node with no kubelet, as a live one would write its own status over this one."""
    await space.deploy("llm", replicas=8, podTemplate={"spec": {"nodeName": "spot"}})
    await space.until(lambda: len(space.pods("llm")) == 8)
    # If they counted as failures, the third would wait for 20 s.
    waits = [
        await seconds_to_replace_all(space, SHUT_DOWN, "--subresource=status") for _ in range(3)
    ]
    figure("seconds until 8 pods had replacements, at most", max(waits))
    assert max(waits) < 8
