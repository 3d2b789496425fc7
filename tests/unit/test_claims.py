"""Which claims stand for GPUs, and what a pod then asks for."""

import pytest

from llmscaler.api import dra
from llmscaler.cli.render.objects import objects
from llmscaler.manifests.params import PodSettings
from tests.builders import spec

CLAIMING = {
    "spec": {
        "resourceClaims": [{"name": "own", "resourceClaimTemplateName": "one"}],
        "containers": [{"name": "engine", "resources": {"claims": [{"name": "own"}]}}],
    }
}


def of_driver(driver):
    return {"spec": {"selectors": [{"cel": {"expression": f"device.driver == '{driver}'"}}]}}


@pytest.mark.parametrize(
    ("name", "body", "is_gpu"),
    [
        ("h100", of_driver("gpu.nvidia.com"), True),
        ("nic-near-gpu", of_driver("dra.net"), False),
        ("channel.nvidia.com", of_driver("compute-domain.nvidia.com"), False),
        ("mig.nvidia.com", None, True),
        ("gpudirect", None, False),
    ],
)
def test_a_class_is_known_by_its_driver(name, body, is_gpu):
    assert dra.is_gpu_class(name, body) == is_gpu


def pod(device_class, **fields):
    requests = [{"name": "r", "firstAvailable": [{"deviceClassName": device_class}]}]
    template = {"kind": "ResourceClaimTemplate", "metadata": {"name": "one"}}
    template["spec"] = {"spec": {"devices": {"requests": requests}}}
    of = spec(podTemplate=CLAIMING, **fields)
    *_, made = objects("ns", "llm", of, PodSettings(sidecar_image="s"), [template])
    return made, made["spec"]["containers"][0]


@pytest.mark.parametrize("gpu", [{}, {"perRank": 0}])
def test_a_claim_for_gpus_takes_the_limits_place(gpu):
    made, engine = pod("gpu.nvidia.com", gpu=gpu)
    assert engine["resources"] == {"claims": [{"name": "own"}]}
    assert made["metadata"]["finalizers"] == ["llmscaler.dev/gpu-release"]
    assert "NVIDIA_VISIBLE_DEVICES" not in [each["name"] for each in engine["env"]]


def test_any_other_claim_leaves_the_gpus_as_they_are():
    assert pod("rdma")[1]["resources"]["limits"] == {"nvidia.com/gpu": 1}
    made, engine = pod("rdma", gpu={"deviceClassName": "gpu.nvidia.com"})
    names = [each["name"] for each in made["spec"]["resourceClaims"]]
    assert engine["resources"] == {"claims": [{"name": name} for name in names]}
    assert len(names) == 2
