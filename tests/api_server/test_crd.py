"""What the API server makes of the generated CRD."""

import pytest

from llmscaler.api.spec import Spec
from tests.api_server.rig import RefusedError


def test_the_api_servers_defaults_are_the_models(api):
    assert api.deploy()["spec"] == Spec(model="m").to_dict()


def test_scale_works_without_replicas_and_past_any_maximum(api):
    api.deploy(elastic={"maxRanksPerEngine": 4})
    assert api.get("llm", "llm", "--subresource=scale")["spec"]["replicas"] == 1
    api.run("scale", "llm", "llm", "--replicas=9")
    assert api.deploy(elastic={"maxRanksPerEngine": 2})["spec"]["replicas"] == 9


def test_kubectl_get_shows_the_columns(api):
    api.deploy()
    header, row = api.run("get", "llm").splitlines()
    assert header.split() == ["NAME", "MODEL", "DESIRED", "READY", "UP-TO-DATE", "STATUS", "AGE"]
    assert row.split()[:2] == ["llm", "m"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model": ""}, "model must be a Hugging Face name or a path"),
        ({"model": "--help"}, "model must be a Hugging Face name or a path"),
        ({"replicas": -1}, "greater than or equal to 0"),
        ({"replicas": 10**6}, "less than or equal to 1024"),
        ({"replica": 2}, 'unknown field "spec.replica"'),
        ({"engine": {"type": "tgi"}}, 'supported values: "vllm"'),
        ({"engine": {"args": ["--port", "1"]}}, "remove that flag"),
        ({"engine": {"args": ["--tensor_parallel_size=2"]}}, "remove that flag"),
        ({"elastic": {"minRanksPerEngine": 1}}, "greater than or equal to 2"),
        ({"elastic": {"minRanksPerEngine": 9}}, "must not be above maxRanksPerEngine"),
        ({"elastic": {"minRanksPerEngine": 3, "ranksPerPod": 2}}, "or a multiple of it"),
        ({"elastic": {}, "gpu": {"perRank": 0}}, "remove gpu.perRank"),
        ({"autoscaling": {"minReplicas": 3, "maxReplicas": 2}}, "must not be above maxReplicas"),
        ({"drain": {"minSeconds": 301}}, "must not exceed timeoutSeconds"),
        ({"rollout": {"maxSurge": 0, "maxUnavailable": 0}}, "cannot both be 0"),
        ({"elastic": {"ranksPerPod": 9}}, "ranksPerPod must not be above maxRanksPerEngine"),
        ({"elastic": {}, "engine": {"type": "sglang"}}, "remove elastic"),
        ({"routers": [{"type": "ascend", "service": "p"}]}, "set role to prefill or decode"),
        ({"routers": [{"type": "sglang", "service": "http://p"}]}, r"routers\[0\].service"),
        (
            {
                "routers": [{"type": "sglang", "service": "p"}],
                "autoscaling": {"minReplicas": 0, "maxReplicas": 1},
            },
            "raise autoscaling.minReplicas",
        ),
        ({"name": "a" * 51}, "use at most 50"),
        ({"name": "qwen2.5"}, "lower-case letters, digits and dashes"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(api, fields, words):
    with pytest.raises(RefusedError, match=words):
        api.deploy(**fields)
