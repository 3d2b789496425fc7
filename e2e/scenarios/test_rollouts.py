import os

import pytest

from e2e.cluster.images import build_image, load_image
from e2e.harness import operator
from e2e.harness.load import load
from e2e.harness.namespace import identity
from e2e.harness.objects import ELASTIC, node_tool, on_node, simulating
from e2e.scenarios.nodes import NODE_2
from e2e.scenarios.steps import is_ready, serving, stalled

CHANGED = {"args": ["--max-model-len=4096"]}


def record_counts(space):
    """(pods that may hold a GPU, ready pods) at every moment from now on."""
    counts = []

    def note():
        pods = [pod for pod in space.pods("llm").values() if pod["status"]["phase"] != "Succeeded"]
        counts.append((len(pods), sum(map(is_ready, pods))))

    space.on_pod_change = note
    return counts


async def roll(space, url, replicas):
    old, counts = set(space.pods("llm")), record_counts(space)
    async with load(url) as tally:
        await space.change("llm", engine=CHANGED)
        await space.settled("llm", replicas)
    assert (tally.faults, old & set(space.pods("llm"))) == ([], set())
    return max(pods for pods, _ in counts), min(ready for _, ready in counts)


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


async def test_a_bad_revision_leaves_the_old_pods_serving_and_reverting_recovers(space):
    url = await serving(space)
    old = {name: identity(pod) for name, pod in space.pods("llm").items()}
    never_pull = {"spec": {"containers": [{"name": "engine", "imagePullPolicy": "Never"}]}}
    async with load(url) as tally:
        await space.change("llm", engine={"image": "localhost/missing:1"}, podTemplate=never_pull)
        assert "localhost/missing:1" in await stalled(space, "ImagePull")
        await space.change(
            "llm", engine={"image": None, **simulating(crash_on_start=1)}, podTemplate=None
        )
        assert "exited with status 1" in await stalled(space, "CrashLoop")
        await space.change("llm", engine={"env": None})
        await space.settled("llm", 1)
    assert tally.faults == []
    assert {name: identity(pod) for name, pod in space.pods("llm").items()} == old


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
    url = await serving(space, 2, podTemplate=on_node(NODE_2))
    before = {name: identity(pod) for name, pod in space.pods("llm").items()}
    values = (f"image.tag={next_release}", "engines.vllm.image=localhost/other:1")
    async with load(url) as tally, operator.upgraded(*values):
        await space.change("llm", rollout={"maxSurge": 2})
        await space.settled("llm", 2)
    assert tally.faults == []
    assert {name: identity(pod) for name, pod in space.pods("llm").items()} == before
    _, fewest_ready = await roll(space, url, 2)
    assert fewest_ready == 1
