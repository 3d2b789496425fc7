"""Which source a node gets."""

import asyncio

import httpx
import pytest

from llmscaler.api.signing import Signer
from llmscaler.cli.doctor.base import Installation
from llmscaler.cli.doctor.gpus import GpuSources
from llmscaler.controller.cluster.cache import Cache
from llmscaler.controller.gpu.readers import GpuReaders
from llmscaler.gpu.settings import EvidenceSettings
from llmscaler.kube.client import KubeError

NVIDIA = "nvidia.com/gpu"


def running(node, namespace="llmscaler", **labels):
    metadata = {
        "namespace": namespace,
        "name": node,
        "uid": node,
        "resourceVersion": "1",
        "labels": labels,
    }
    status = {
        "phase": "Running",
        "podIP": "127.0.0.1",
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    return {"metadata": metadata, "spec": {"nodeName": node}, "status": status}


class ExportersOnAAndB:
    async def list(self, kind, namespace, selector, from_cache):
        return [running("a"), running("b")], 1


@pytest.mark.parametrize(
    ("prometheus", "last_resort"), [(None, "NoneType"), (object(), "ExporterInPrometheus")]
)
async def test_each_node_gets_its_best_source_and_a_failing_agent_is_passed_over(
    prometheus, last_resort
):
    cache, agent = Cache("llmscaler"), {"app.kubernetes.io/component": "node-agent"}
    cache.pods.put(running("a", **agent))
    cache.pods.put(running("c", namespace="tenant", **agent))
    no_driver = httpx.MockTransport(lambda _: httpx.Response(200, json={"error": "no driver"}))

    def source(node, resource=NVIDIA):
        return type(readers.source(node, resource)).__name__

    async with httpx.AsyncClient(transport=no_driver) as client, asyncio.TaskGroup() as tasks:
        readers = GpuReaders(EvidenceSettings(), cache, client, prometheus, Signer(), tasks)
        await readers.discover(ExportersOnAAndB())
        assert [source(node) for node in "abc"] == ["NodeAgent", "ExporterPod", last_resort]
        assert source("a", "amd.com/gpu") == "NoneType"
        readers.refresh("a", NVIDIA)
    assert source("a") == "ExporterPod"


class ExporterInMonitoring:
    async def list(self, kind, namespace, selector):
        seen = namespace in (None, "monitoring") and "dcgm" in selector
        return [running("a", "monitoring")] * seen, 1

    async def lines(self, path):
        assert path == "/api/v1/namespaces/monitoring/pods/a:9400/proxy/metrics"
        yield b'DCGM_FI_DEV_FB_USED{UUID="GPU-0"} 3'


@pytest.mark.parametrize(
    ("watched", "dcgm", "result"),
    [(None, {}, "ok"), ("team", {}, "warn"), ("team", {"namespace": "monitoring"}, "ok")],
)
async def test_doctor_counts_only_an_exporter_that_the_operator_would_find(watched, dcgm, result):
    settings = {"watchNamespace": watched, "gpuEvidence": {"exporters": {"dcgm": dcgm}}}
    installation = Installation.model_validate({"namespace": "llmscaler", **settings})
    sources = await GpuSources.find(ExporterInMonitoring(), installation)
    node = {"metadata": {"name": "a"}, "status": {"allocatable": {NVIDIA: "8"}}}
    assert (await sources.check(node, NVIDIA, "8")).result == result


@pytest.mark.parametrize(
    ("node", "value"),
    [
        ({"labels": {"cloud.google.com/gke-accelerator": "nvidia-l4"}}, "preset=gke"),
        ({"labels": {"nvidia.com/gpu.deploy.container-toolkit": "true"}}, "=gpu-operator-nri"),
        ({"labels": {"node.openshift.io/os_id": "rhcos"}}, "preset=openshift"),
        ({"provider": "aws:///eu-west-1a/i-1"}, "preset=eks"),
        ({"version": "v1.33.4+k3s1"}, "preset=k3s"),
        ({}, "nodeAgent.enabled"),
    ],
)
async def test_doctor_names_the_preset(node, value):
    class Empty:
        async def list(self, *_):
            return [], 1

        async def get(self, *_):
            raise KubeError("no such RuntimeClass", 404)

    body = {
        "metadata": {"name": "a", "labels": node.get("labels", {})},
        "spec": {"providerID": node.get("provider")},
        "status": {"nodeInfo": {"kubeletVersion": node.get("version")}},
    }
    sources = await GpuSources.find(Empty(), Installation(namespace="llmscaler"))
    assert value in (await sources.check(body, NVIDIA, "8")).message
