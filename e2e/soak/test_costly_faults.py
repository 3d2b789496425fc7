"""Faults that must cost something: the requests on that pod, and no others."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest

from e2e.harness import faults
from e2e.harness.load import load
from e2e.harness.objects import node_tool, over_both_nodes
from e2e.scenarios.nodes import NODE_1, NODE_2
from e2e.scenarios.steps import faults as faults_of
from e2e.scenarios.steps import is_ready, open_requests, pod_url, serving

pytestmark = [pytest.mark.alone, pytest.mark.timeout(600)]


@pytest.mark.parametrize("part", ["engine", "sidecar", "node"])
async def test_only_the_requests_on_that_pod_are_lost_and_it_heals(space, figure, part):
    # Room for one pod on the second node, and the spread puts one there.
    await space.apply(node_tool("others", NODE_2, "sleep", "infinity", gpus=15))
    url = await serving(space, 2, podTemplate=over_both_nodes("llm"))
    by_node = {pod["spec"]["nodeName"]: name for name, pod in space.pods("llm").items()}
    survivor, victim = by_node[NODE_1], by_node[NODE_2]
    doomed = await open_requests(space, victim, tokens=600)

    def healed():
        ready = [name for name, pod in space.pods("llm").items() if is_ready(pod)]
        return len(ready) == 2 and space.deployments["llm"]["status"]["readyReplicas"] == 2

    async with AsyncExitStack() as stack:
        beside = await stack.enter_async_context(load(pod_url(space, survivor), clients=4))
        began = time.monotonic()
        if part == "node":
            await stack.enter_async_context(faults.node_lost(NODE_2))
        else:
            await faults.kill_container(space.all_pods[victim], part)
        await space.until(lambda: not is_ready(space.all_pods[victim]))
        figure("seconds until it was out of the Service", time.monotonic() - began)
        await space.until(healed)
        figure("seconds until two pods served again", time.monotonic() - began)
        async with load(url, clients=12) as afterwards:
            await asyncio.sleep(5)
        ended, hanging = await asyncio.wait(doomed, timeout=1)
        for task in hanging:
            task.cancel()
    # Nothing tells a client that a node has gone, so it would wait for its own timeout.
    assert not hanging or part == "node"
    assert len(await faults_of(list(ended))) == len(ended)
    assert (beside.faults, afterwards.faults) == ([], [])
    await space.settled("llm", 2)
