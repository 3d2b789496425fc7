"""GPUs by claim, from the test driver under the real scheduler and kubelet."""

import asyncio
import json
import os

import pytest

from e2e.cluster.features import HAS_DRA
from e2e.harness.kubectl import kubectl
from e2e.harness.load import load
from e2e.harness.objects import ELASTIC, on_node, simulating
from e2e.scenarios.nodes import NODE_1
from e2e.scenarios.steps import CHANGED, device_of, gone, serving, share_memory, stalled
from e2e.scenarios.test_gpu_release import leak_taints

pytestmark = pytest.mark.skipif(not HAS_DRA, reason="needs Kubernetes 1.34")

BY_CLAIM = {"deviceClassName": "sim-gpu"}


def claim_template(name, device_class, count=1):
    requests = [{"name": "r", "exactly": {"deviceClassName": device_class, "count": count}}]
    head = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate"}
    return {
        **head,
        "metadata": {"name": name},
        "spec": {"spec": {"devices": {"requests": requests}}},
    }


def claiming(template, **container):
    container = {"name": "engine", "resources": {"claims": [{"name": "own"}]}, **container}
    claims = [{"name": "own", "resourceClaimTemplateName": template}]
    return {"spec": {"resourceClaims": claims, "containers": [container]}}


def limits(space, name="llm"):
    engines = (pod["spec"]["containers"][0] for pod in space.pods(name).values())
    return [each["resources"].get("limits") for each in engines]


async def leave_free_on_node_1(space, gpus):
    await space.apply(claim_template("others", "sim-gpu", 8 - gpus))
    spec = claiming("others", image=os.environ["SIM_IMAGE"], command=["sleep", "900"])["spec"]
    spec |= on_node(NODE_1)["spec"] | {"terminationGracePeriodSeconds": 1}
    await space.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "o"}, "spec": spec})
    await space.kubectl("wait", "pod/o", "--for=condition=Ready", "--timeout=60s")


@pytest.mark.parametrize(
    ("spec", "sizes", "pods"),
    [
        ({"engine": simulating(load_seconds=8)}, (2, 1), 1),
        ({"engine": {"pipelineParallel": 2, "nodes": 2}}, (2, 1), 2),
        ({"elastic": ELASTIC}, (3, 2), 1),
    ],
    ids=["replicas", "groups", "elastic"],
)
async def test_a_scale_down_loses_nothing_and_confirms_each_gpu(space, spec, sizes, pods):
    url = await serving(space, sizes[0], gpu=BY_CLAIM, **spec)
    assert not any(limits(space))
    async with load(url, tokens=(10, 200)) as tally:
        await asyncio.sleep(2)
        await space.scale("llm", sizes[1])
        await space.settled("llm", sizes[1])
    assert (tally.faults, len(space.events("GPUReleased"))) == ([], pods)


async def test_a_claim_in_the_template_counts_if_it_is_for_gpus(space):
    await space.deploy("llm", podTemplate=claiming("one-gpu"))
    await space.deploy("nic", podTemplate=claiming("one-nic"))
    assert "one-gpu, which does not exist" in await stalled(space, "PodRejected")
    await space.apply(claim_template("one-gpu", "sim-gpu"), claim_template("one-nic", "rdma"))
    await space.settled("llm", 1)
    assert "rdma" in await stalled(space, "Unschedulable", "nic")
    assert (limits(space), limits(space, "nic")) == ([None], [{"nvidia.com/gpu": "1"}])
    await space.scale("llm", 0)
    await space.settled("llm", 0)
    assert len(space.events("GPUReleased")) == 1


@pytest.mark.alone
async def test_on_a_full_node_a_rollout_waits_for_each_gpus_memory(space):
    await leave_free_on_node_1(space, 2)
    rollout = {"schedulingTimeoutSeconds": 1}
    url = await serving(space, 2, gpu=BY_CLAIM, podTemplate=on_node(NODE_1), rollout=rollout)
    old = set(space.pods("llm"))
    for pod in old:
        device = await space.until(lambda pod=pod: device_of(space.all_pods[pod]))
        await share_memory(space, f"cache-{pod}", NODE_1, device, 12)
    async with load(url) as tally:
        await space.change("llm", engine=CHANGED)
        await gone(space, *old)
        await space.settled("llm", 2)
    assert (tally.faults, len(space.events("GPUReleased"))) == ([], 2)
    statuses = (pod["status"]["containerStatuses"][0] for pod in space.pods("llm").values())
    assert [each["restartCount"] for each in statuses] == [0, 0]


@pytest.mark.alone
async def test_a_leak_takes_out_its_gpu_and_not_the_node(space):
    async def rules():
        return json.loads(await kubectl("get", "devicetaintrules", "--output=json"))["items"]

    await leave_free_on_node_1(space, 2)
    gpu = BY_CLAIM | {"release": {"timeoutSeconds": 3, "onLeak": "Taint"}}
    await serving(space, gpu=gpu, podTemplate=on_node(NODE_1))
    [pod] = space.pods("llm")
    device = await space.until(lambda: device_of(space.all_pods[pod]))
    await share_memory(space, "cache", NODE_1, device, 600)
    await space.scale("llm", 0)
    [message] = await space.until(lambda: space.events("GPULeaked"))
    assert message.endswith("the GPU is tainted")
    assert (len(await rules()), await leak_taints()) == (1, [])

    await gone(space, pod)
    await space.scale("llm", 2)
    await space.until(lambda: space.deployments["llm"]["status"]["readyReplicas"] == 1)
    assert "cannot allocate all claims" in await stalled(space, "Unschedulable")
    await space.kubectl("delete", "pod", "cache")
    await space.settled("llm", 2, seconds=400)
    assert await rules() == []
