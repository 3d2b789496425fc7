"""What `render` and `doctor` say of a spec that is valid, but will not work well."""

import json

import pytest

from tests.builders import SIZED
from tests.cli.rendering import render

MODULE = ["python3", "-m", "vllm.entrypoints.openai.api_server"]
PROBED = {"name": "engine", "livenessProbe": {"tcpSocket": {"port": 30000}}}
RDMA = {"resources": {"limits": {"rdma/ib": 1}}}
EFA = {"name": "engine", "resources": {"limits": {"vpc.amazonaws.com/efa": 1}}}


def warnings(*options, **spec):
    head = {"apiVersion": "llmscaler.dev/v1alpha1", "kind": "LLMDeployment"}
    body = {**head, "metadata": {"name": "m"}, "spec": {"model": "m", **spec}}
    result = render("-", *options, stdin=json.dumps(body))
    assert result.exit_code == 0, result.stderr
    return "".join(line for line in result.stderr.splitlines() if line.startswith("warning: "))


@pytest.mark.parametrize(
    ("spec", "warned"),
    [
        ({"elastic": {}}, True),
        ({"elastic": {}, "podTemplate": {"metadata": {"labels": {"a.io/default": "x"}}}}, True),
        ({"elastic": {}, "podTemplate": {"metadata": {"labels": {"a.io/process": "x"}}}}, True),
        ({"elastic": {}, "podTemplate": {"spec": {"nodeSelector": {"a.io/rdma": "true"}}}}, True),
        ({"elastic": {"ranksPerPod": 4}}, True),
        ({"elastic": {"ranksPerPod": 8}}, False),
        ({"elastic": {}, "engine": RDMA}, False),
        ({"elastic": {}, "podTemplate": {"spec": {"containers": [EFA]}}}, False),
        ({"elastic": {}, "podTemplate": {"spec": {"resourceClaims": [{"name": "nic"}]}}}, False),
        ({"elastic": {}, "gpu": {"resource": "huawei.com/Ascend910"}}, False),
        ({"replicas": 8}, False),
    ],
)
def test_an_engine_that_spans_pods_needs_rdma(spec, warned):
    assert ("no RDMA device" in warnings(**spec)) == warned


def test_the_charts_pod_defaults_may_bring_the_device(tmp_path):
    pods = {"sidecarImage": "s", "template": {"spec": {"containers": [EFA]}}}
    (config := tmp_path / "settings.yaml").write_text(json.dumps({"namespace": "n", "pods": pods}))
    assert warnings("--config", config, elastic={}, engine=SIZED) == ""


def test_no_default_engine_is_disaggregated_by_the_sglang_router():
    def behind(kind, role, router="sglang"):
        routers = [{"type": router, "service": "router", "role": role}]
        return warnings(engine={"type": kind, "image": "i", **SIZED}, routers=routers)

    assert "listens on loopback" in behind("sglang", "prefill")
    assert "ignores that router's bootstrap fields" in behind("vllm", "decode")
    assert behind("sglang", "regular") == behind("custom", "decode") == ""
    assert behind("vllm", "decode", "ascend") == ""


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({}, "requests no cpu or memory"),
        ({"engine": {"resources": {"requests": {"cpu": 0.5}}}}, "requests no memory"),
        ({"engine": {"resources": {"limits": {"nvidia.com/gpu": 4}}}}, "but the pod asks for 1"),
        ({"engine": {"resources": {"requests": {"nvidia.com/gpu": "2"}}}}, "the pod asks for 1"),
        ({"engine": {"resources": {"limits": {"amd.com/gpu": 1}}}}, "that name to gpu.resource"),
        ({"engine": {"command": ["vllm", "serve", "--port=80"]}}, "sets the host and the port"),
        ({"engine": {"command": ["bash", "-c", "/start.sh"]}}, 'unless it uses "$@"'),
        ({"engine": {"command": MODULE, "args": ["--model=x"]}}, "serve x, and not spec.model"),
        ({"podTemplate": {"spec": {"containers": [PROBED]}}}, "a livenessProbe can kill"),
        ({"engine": {"args": ["--seed=1 --dtype=half"]}}, "holds several flags"),
        ({"engine": {"args": ["-pp=4"]}, "gpu": {"perRank": 2}}, "split over 4 GPUs"),
        ({"podTemplate": {"spec": {"containers": [{"name": "vllm"}]}}}, "ours is named engine"),
    ],
)
def test_what_was_carried_over_from_a_deployment(spec, words):
    assert words in warnings(**spec)
