"""The pods and the flags that follow from an engine's shape."""

import json

import pytest

from llmscaler.api.sidecar import CONFIG_ENV
from llmscaler.cli.render.objects import objects
from llmscaler.engines import ENGINES
from llmscaler.manifests.params import PodSettings
from llmscaler.manifests.revision import makes_the_same_pod
from llmscaler.manifests.warnings import spec_warnings
from tests.builders import SIZED, spec

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def pods(**fields):
    made = objects("ns", "llm", spec(**fields), PodSettings(sidecar_image="ours"))
    return [each for each in made if each["kind"] == "Pod"]


def gpus(pod):
    return pod["spec"]["containers"][0]["resources"].get("limits", {}).get("nvidia.com/gpu", 0)


def flags(pod):
    command = pod["spec"]["containers"][0]["command"]
    return set(command[command.index("--") :])


@pytest.mark.parametrize(
    ("engine", "gpu", "expected"),
    [
        ({"dataParallel": 8}, {}, [8]),
        ({"tensorParallel": 4, "pipelineParallel": 2}, {}, [8]),
        ({"tensorParallel": 8, "pipelineParallel": 2, "nodes": 2}, {}, [8, 8]),
        ({"tensorParallel": 2, "dataParallel": 8, "nodes": 4}, {}, [4] * 4),
        ({"pipelineParallel": 2, "nodes": 2}, {"perRank": 0}, [0, 0]),
        ({"args": ["-pp", "2"]}, {"perRank": 2}, [2]),
        ({"args": ["-pp", "2"]}, {}, [2]),
        ({"args": ["--pipeline_parallel_size=3"], "tensorParallel": 2}, {}, [6]),
        ({"type": "sglang", "args": ["--pp-size", "2"]}, {}, [2]),
        ({"args": ["-pp", "$(STAGES)"]}, {}, [1]),
        ({"type": "custom", "image": "mine", "args": ["-pp", "2"]}, {}, [1]),
    ],
)
def test_the_gpus_of_each_pod(engine, gpu, expected):
    assert [gpus(pod) for pod in pods(engine=engine, gpu=gpu)] == expected


def test_only_vllms_leader_has_an_api_server():
    leader, follower = map(flags, pods(engine={"dataParallel": 16, "nodes": 2}))
    assert leader - follower == {"--node-rank=0", "--api-server-count=1"}
    assert follower - leader == {"--node-rank=1", "--headless"}


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [(1, {"--tp-size=2", "--dp-size=4"}), (2, {"--tp-size=8", "--attn-dp-size=4"})],
)
def test_sglang_spreads_only_attention_over_nodes(nodes, expected):
    engine = {"type": "sglang", "tensorParallel": 2, "dataParallel": 4, "nodes": nodes}
    assert {each for each in flags(pods(engine=engine)[0]) if "p-size" in each} == expected


def test_writing_out_the_defaults_replaces_no_pod():
    ones = spec(engine={"dataParallel": 1, "pipelineParallel": 1, "nodes": 1})
    assert makes_the_same_pod(ones.revision, spec().revision, None, {})
    two = spec(engine={"pipelineParallel": 2, "nodes": 2})
    four = spec(engine={"pipelineParallel": 2, "nodes": 4, "tensorParallel": 2})
    assert not makes_the_same_pod(two.revision, four.revision, None, {})


def test_a_templates_gates_affinity_and_args_reach_every_member():
    theirs = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "cache"}}}
    template = {
        "schedulingGates": [{"name": "theirs"}],
        "affinity": {"podAffinity": {REQUIRED: [theirs]}},
        "containers": [{"name": "engine", "args": ["--seed=1"], "livenessProbe": {"exec": {}}}],
    }
    engine = {"dataParallel": 2, "nodes": 2, "topologyKey": "rack"}
    members = [each["spec"] for each in pods(engine=engine, podTemplate={"spec": template})]
    for member in members:
        assert [each["name"] for each in member["schedulingGates"]] == [
            "theirs",
            "llmscaler.dev/group",
        ]
        terms = member["affinity"]["podAffinity"][REQUIRED]
        assert [each["topologyKey"] for each in terms] == ["zone", "rack"]
        assert member["containers"][0]["args"] == ["--seed=1"]
    assert ["livenessProbe" in each["containers"][0] for each in members] == [True, False]


def test_kueue_is_told_of_each_group():
    members = [
        each["metadata"] for each in pods(engine={"dataParallel": 2, "nodes": 2}, replicas=2)
    ]
    groups = [each["labels"]["kueue.x-k8s.io/pod-group-name"] for each in members]
    assert groups == ["llm-00000", "llm-00000", "llm-00001", "llm-00001"]
    assert {each["annotations"]["kueue.x-k8s.io/pod-group-total-count"] for each in members} == {
        "2"
    }


def test_the_sidecar_reads_the_load_of_all_ranks():
    [pod] = pods(engine={"dataParallel": 2})
    env = {each["name"]: each.get("value") for each in pod["spec"]["initContainers"][0]["env"]}
    page = "".join(f'vllm:num_requests_waiting{{engine="{n}"}} 3\n' for n in range(2))
    ranks = json.loads(env[CONFIG_ENV])["dataParallel"]
    assert ENGINES["vllm"].gauges(page, ranks).waiting == 6


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        ({"args": ["-pp", "2"]}, "use engine.pipelineParallel"),
        ({"args": ["--nnodes=2"]}, "use engine.nodes"),
        ({"topologyKey": "rack"}, "no effect without engine.nodes"),
        ({"tensorParallel": 16, "nodes": 2}, "no RDMA device"),
    ],
)
def test_warnings(engine, words):
    [warning] = spec_warnings(spec(engine=engine | SIZED), {})
    assert words in warning


def test_a_stage_on_each_node_needs_no_rdma():
    assert not list(spec_warnings(spec(engine={"pipelineParallel": 2, "nodes": 2, **SIZED}), {}))
