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


async def test_pods_that_end_together_are_all_replaced_at_once(space, figure):
    replicas = 6
    await serving(space, replicas)

    async def end_all(how, patch, *options):
        seen = set(space.pods_seen)
        await patch_pods(space, patch, *space.pods("llm"), *options)
        began = time.monotonic()
        await space.until(lambda: len(space.pods_seen - seen) >= replicas, "new pods", 20)
        figure(f"seconds from {how} until all had a replacement", time.monotonic() - began)
        await space.until(lambda: len(ready_pods(space) - seen) == replicas, "them to serve")
        await space.settled("llm", replicas)

    await end_all("a shutdown", SHUT_DOWN, "--subresource=status")
    assert not space.deployments["llm"]["status"].get("recentFailures")
    await end_all("the kubelet's ending them", ENDED_BY_THE_KUBELET)
