import json

import pytest

from e2e.harness import operator
from e2e.harness.kubectl import kubectl, tool
from e2e.harness.load import load
from e2e.harness.namespace import identity
from e2e.scenarios.nodes import NODE_2
from e2e.scenarios.steps import serving

ENFORCE = "pod-security.kubernetes.io/enforce"
TAINT = "llmscaler.dev/gpu-leak"


@pytest.fixture
async def install():
    """Installs the chart with the values that it has now, as is done in the end in any case."""
    values = await tool("helm", "get", "values", "llmscaler", *operator.SCOPE, "--output=json")

    async def install(*options):
        release = ("llmscaler", operator.CHART, *operator.SCOPE, "--values=-", "--wait")
        await tool("helm", "upgrade", "--install", *release, *options, stdin=values)

    yield install
    await kubectl("label", "namespace", "llmscaler", f"{ENFORCE}-")
    if TAINT in await taints():
        await kubectl("taint", "node", NODE_2, f"{TAINT}-")
    await install("--force-conflicts")


async def taints():
    node = json.loads(await kubectl("get", "node", NODE_2, "--output=json"))
    return [each["key"] for each in node["spec"].get("taints", [])]


@pytest.mark.alone
async def test_models_serve_through_an_uninstall_and_a_reinstall_under_pod_security(
    install, space, figure
):
    def with_finalizer():
        return {
            name for name, pod in space.pods("llm").items() if pod["metadata"].get("finalizers")
        }

    url = await serving(space, 3)
    deleted, *kept = space.pods("llm")
    before = [identity(space.all_pods[name]) for name in kept]
    await kubectl("taint", "node", NODE_2, f"{TAINT}:NoSchedule")
    await kubectl("label", "namespace", "llmscaler", f"{ENFORCE}=restricted")
    async with load(url) as tally:
        await tool("helm", "uninstall", "llmscaler", *operator.SCOPE)
        await space.until(lambda: not with_finalizer(), "the finalizers to go")
        assert (await taints(), await operator.pods()) == ([], [])
        assert "llmscaler" not in await kubectl(
            "get", "clusterroles,apiservices", "--selector=app.kubernetes.io/part-of=llmscaler"
        )
        await space.kubectl("delete", "pod", deleted, "--timeout=60s")
        await space.change("llm", replicas=2)

        await install("--set=nodeAgent.enabled=false")
        await space.settled("llm", 2)
        await space.until(lambda: with_finalizer() == set(kept), "the finalizers to come back")
    figure("requests, none lost", len(tally.replies))
    assert tally.faults == []
    assert [identity(space.all_pods[name]) for name in kept] == before
