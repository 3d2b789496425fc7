"""From a released commit's operator, sidecar, chart and CRD to this checkout's."""

import asyncio
import json
import os
import subprocess

import pytest
import yaml

from e2e.cluster.cache import PROJECT
from e2e.cluster.images import build_image, load_image
from e2e.harness import operator
from e2e.harness.kubectl import kubectl
from e2e.harness.load import load
from e2e.harness.objects import ELASTIC
from e2e.scenarios.steps import balancers, gone, identities, leader_of, serving

pytestmark = pytest.mark.alone

OLDER_RELEASE = os.environ.get("OLDER_RELEASE") or "70e1eef"


@pytest.fixture
def older_source(tmp_path):
    """A shallow clone must first fetch that commit."""
    command = ["git", "archive", OLDER_RELEASE, "operator", "charts", "crds"]
    archive = subprocess.check_output(command, cwd=PROJECT)
    subprocess.run(["tar", "--extract"], input=archive, cwd=tmp_path, check=True)
    return tmp_path


@pytest.fixture
def older_image(older_source):
    """Over today's libraries, since the cluster's network reaches no others."""
    (older_source / "Dockerfile").write_text(
        "ARG BASE\nFROM ${BASE}\nCOPY operator /older\nENV PYTHONPATH=/older\n"
    )
    image = build_image("llmscaler", {".": older_source}, {"BASE": os.environ["LLMSCALER_IMAGE"]})
    load_image(image)
    return image


@pytest.fixture
async def upgrade(older_source, older_image):
    """The older release runs until this is called."""

    async def install(source, image):
        tag = image.partition(":")[2]
        await operator.upgrade(f"image.tag={tag}", chart=str(source / "charts/llmscaler"))
        await operator.only_runs(image)
        crd = await kubectl("get", "crd", "llmdeployments.llmscaler.dev", "--output=json")
        shipped = yaml.safe_load((source / "crds/llmdeployments.yaml").read_text())
        assert schema_of(json.loads(crd)) == schema_of(shipped)

    async def to_this_checkout():
        await install(PROJECT, os.environ["LLMSCALER_IMAGE"])

    try:
        await install(older_source, older_image)
        yield to_this_checkout
    finally:
        await to_this_checkout()


def schema_of(crd):
    return crd["spec"]["versions"][0]["schema"]


def stale_settings(space, name):
    engines = space.deployments[name]["status"]["engines"]
    return {tuple(engine.get("staleSettings", ())) for engine in engines}


async def test_an_upgrade_restarts_nothing_and_older_sidecars_resize_and_leave_as_they_should(
    older_image, upgrade, space, figure
):
    url, moe_url = await asyncio.gather(
        serving(space, 2), serving(space, 3, "moe", elastic=ELASTIC)
    )
    before, leader = identities(space), leader_of(space, "moe")
    sidecars = {pod["spec"]["initContainers"][-1]["image"] for pod in space.all_pods.values()}
    assert sidecars == {older_image}
    async with load(url) as tally, load(moe_url, clients=2) as moe_tally:
        await upgrade()
        for name, size in (("llm", 2), ("moe", 3)):
            await space.change(name, rollout={"maxSurge": 2})
            await space.settled(name, size)
            assert stale_settings(space, name) == {()}
            await space.change(name, drain={"timeoutSeconds": 600})
            await space.settled(name, size)
            assert stale_settings(space, name) == {("drain.timeoutSeconds",)}
            assert "drain.timeoutSeconds" in space.condition(name, "Ready")["message"]
        assert identities(space) == before
        for name, size in (("llm", 1), ("moe", 2), ("moe", 3)):
            await space.scale(name, size)
            await space.settled(name, size)
    figure("requests, none lost", len(tally.replies) + len(moe_tally.replies))
    assert tally.faults + moe_tally.faults == []
    assert identities(space)[leader] == before[leader]
    assert (len(space.events("GPUReleased")), space.departures.out_of_order()) == (2, {})


async def test_a_balancer_works_before_older_sidecars_alone_and_beside_new_ones(
    older_image, upgrade, space
):
    url = await serving(space, engine={"args": ["--max-num-seqs=4"]})
    [older], before = space.all_pods, identities(space)
    async with load(url, clients=16, tokens=(40, 60)) as tally:
        await upgrade()
        await space.change("llm", balancer={})
        await space.settled("llm", 1)
        assert space.deployments["llm"]["status"]["balancer"]["olderEngines"] == 1
        # Until its clients have moved, and the rest of them wait in the balancers.
        async with asyncio.timeout(90):
            while (await space.requests_by_pod("llm"))[older] > 10:
                await asyncio.sleep(0.5)
        await space.scale("llm", 2)
        await space.settled("llm", 2)
        async with asyncio.timeout(20):
            while min((await space.requests_by_pod("llm")).values()) < 4:
                await asyncio.sleep(0.5)
        assert identities(space)[older] == before[older]
        await space.evict(older)
        await gone(space, older)
        await space.settled("llm", 2)
    assert tally.faults == []


async def test_an_upgrade_replaces_the_balancers_and_no_engine(space, tmp_path):
    (tmp_path / "Dockerfile").write_text("ARG BASE\nFROM ${BASE}\nENV NEXT=1\n")
    image = build_image("llmscaler", {".": tmp_path}, {"BASE": os.environ["LLMSCALER_IMAGE"]})
    load_image(image)
    url = await serving(space, balancer={})
    [engine], before, old = space.pods("llm"), identities(space), set(balancers(space))
    upgraded = operator.upgraded(f"image.tag={image.partition(':')[2]}")
    async with load(url, tokens=(20, 400)) as tally, upgraded:
        await gone(space, *old)
        await space.settled("llm", 1)
        images = [pod["spec"]["containers"][0]["image"] for pod in balancers(space).values()]
    assert (tally.faults, images) == ([], [image, image])
    assert identities(space)[engine] == before[engine]
