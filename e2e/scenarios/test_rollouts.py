"""Rollouts that complete, with room for a new pod and without."""

import asyncio
import os
import time

import pytest

from e2e.cluster.images import build_image, load_image
from e2e.harness import operator
from e2e.harness.load import load
from e2e.harness.namespace import identity
from e2e.harness.objects import ELASTIC, node_tool, on_node
from e2e.scenarios.nodes import NODE_1, NODE_2
from e2e.scenarios.steps import CHANGED, PodCounts, limit_gpus, patch_pods, ready_pods, serving

SCHEDULING_SECONDS = 8
IMPATIENT = {"schedulingTimeoutSeconds": SCHEDULING_SECONDS}


async def roll(space, url, replicas, **spec):
    old, counts = set(space.pods("llm")), PodCounts(space)
    async with load(url) as tally:
        await space.change("llm", engine=CHANGED, **spec)
        await space.settled("llm", replicas)
    assert (tally.faults, old & set(space.pods("llm"))) == ([], set())
    return counts.most_pods, counts.fewest_ready


@pytest.mark.parametrize(
    ("rollout", "extremes"),
    [({}, (3, 2)), ({"maxSurge": 0, "maxUnavailable": 1}, (2, 1))],
    ids=["surge", "in place"],
)
async def test_a_rollout_keeps_its_bounds_and_loses_nothing(space, rollout, extremes):
    assert await roll(space, await serving(space, 2, rollout=rollout), 2) == extremes
    assert space.departures.out_of_order() == {}


async def test_an_elastic_engine_is_rolled_as_a_unit(space):
    assert await roll(space, await serving(space, 3, elastic=ELASTIC), 3) == (6, 3)
    assert len(space.events("GPUReleased")) == 3


async def roll_with_no_room(space, url, figure, **spec):
    """One of two engines makes room, and not before a node autoscaler has had its time."""

    async def seconds_until_one_leaves():
        began = time.monotonic()
        await space.until(lambda: len(ready_pods(space)) < 2, "an old engine to make room", 60)
        return time.monotonic() - began

    async with asyncio.TaskGroup() as tasks:
        waited = tasks.create_task(seconds_until_one_leaves())
        _, fewest_ready = await roll(space, url, 2, **spec)
    figure("seconds until an old engine made room", waited.result())
    # Kubernetes rounds its timestamps down to the second.
    assert (fewest_ready, waited.result() > SCHEDULING_SECONDS - 1) == (1, True)


async def test_a_rollout_completes_with_the_quota_used_up(space, figure):
    url = await serving(space, 2, rollout=IMPATIENT)
    await limit_gpus(space, 2)
    await roll_with_no_room(space, url, figure)


async def test_a_rollout_completes_with_one_pod_on_every_node_and_anti_affinity(space, figure):
    selector = {"matchLabels": {"llmscaler.dev/deployment": "llm"}}
    apart = {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}
    pool = {"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE_1, NODE_2]}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    affinity = {
        "podAntiAffinity": {required: [apart]},
        "nodeAffinity": {required: {"nodeSelectorTerms": [{"matchExpressions": [pool]}]}},
    }
    url = await serving(space, 2, rollout=IMPATIENT, podTemplate={"spec": {"affinity": affinity}})
    await roll_with_no_room(space, url, figure)


async def admit_two_at_a_time(space):
    """As Kueue does, by removing a pod's scheduling gate."""
    while True:
        pods = space.pods("llm")
        gated = [name for name, pod in pods.items() if pod["spec"].get("schedulingGates")]
        if gated and len(pods) - len(gated) < 2:
            await patch_pods(space, {"spec": {"schedulingGates": None}}, gated[0])
        await asyncio.sleep(1)


async def test_a_rollout_completes_behind_a_scheduling_gate(space, figure):
    url = await serving(space, 2, rollout=IMPATIENT)
    gated = {"spec": {"schedulingGates": [{"name": "example.com/admission"}]}}
    async with asyncio.TaskGroup() as tasks:
        queue = tasks.create_task(admit_two_at_a_time(space))
        await roll_with_no_room(space, url, figure, podTemplate=gated)
        queue.cancel()


@pytest.fixture
def next_release(tmp_path):
    """The tag of another image of the operator and the sidecar."""
    (tmp_path / "Dockerfile").write_text("ARG BASE\nFROM ${BASE}\nENV RELEASE=next\n")
    image = build_image("llmscaler", {".": tmp_path}, {"BASE": os.environ["LLMSCALER_IMAGE"]})
    load_image(image)
    return image.partition(":")[2]


@pytest.mark.alone
async def test_on_a_full_cluster_an_upgrade_restarts_nothing_and_a_rollout_completes(
    space, next_release
):
    await space.apply(node_tool("others", NODE_2, "sleep", "infinity", gpus=14))
    url = await serving(space, 2, podTemplate=on_node(NODE_2), rollout=IMPATIENT)
    before = {name: identity(pod) for name, pod in space.pods("llm").items()}
    values = (f"image.tag={next_release}", "engines.vllm.image=localhost/other:1")
    async with load(url) as tally, operator.upgraded(*values):
        await space.change("llm", rollout={"maxSurge": 2})
        await space.settled("llm", 2)
    assert tally.faults == []
    assert {name: identity(pod) for name, pod in space.pods("llm").items()} == before
    _, fewest_ready = await roll(space, url, 2)
    assert fewest_ready == 1
