"""What the API server refuses of `spec.engine`, for each engine's own flags."""

import pytest

from tests.api_server.rig import RefusedError


@pytest.mark.parametrize(
    ("kind", "args", "words"),
    [
        ("vllm", ["--host=0.0.0.0"], "the host and the port"),
        ("vllm", ["-tp", "2"], "use engine.tensorParallel"),
        ("vllm", ["--data-parallel-size", "8"], "engine.dataParallel"),
        ("vllm", ["--headless"], "engine.nodes"),
        ("vllm", ["--grpc"], "plain HTTP"),
        ("vllm", ["--ssl-keyfile=/tls/key"], "a gateway for TLS"),
        ("sglang", ["--ssl_certfile", "/tls/cert"], "a gateway for TLS"),
        ("vllm", ["--data_parallel_size_local", "2"], "use engine.tensorParallel"),
        ("vllm", ["--hos=0.0.0.0"], "the host and the port"),
        ("vllm", ["--tensor-parallel", "2"], "use engine.tensorParallel"),
        ("sglang", ["--tp-s=2"], "use engine.tensorParallel"),
        ("sglang", ["--port", "1"], "the host and the port"),
        ("sglang", ["--tp", "2"], "use engine.tensorParallel"),
        ("sglang", ["--dp_size=2"], "use engine.tensorParallel"),
        ("sglang", ["--tensor-parallel-size", "2"], "use engine.tensorParallel"),
        ("sglang", ["--model-path=other"], "the model"),
        ("dynamo", ["--http-port=1"], "the host and the port"),
        ("dynamo", ["--elastic_ep_max_dp_size=2"], "use engine.tensorParallel"),
        ("dynamo", ["--discovery-backend", "etcd"], "how the frontend reaches its worker"),
    ],
)
def test_a_flag_that_fights_the_operator_is_refused(api, kind, args, words):
    with pytest.raises(RefusedError, match=f"engine.args: llmscaler sets .*{words}"):
        api.deploy(engine={"type": kind, "args": args})


@pytest.mark.parametrize(
    "engine",
    [
        {"type": "vllm", "args": ["--model-impl=vllm", "--data-parallel-rpc-port=1"]},
        {"type": "vllm", "args": ["--pooler-config={}", "--api-key=k", "-dpb", "mp"]},
        {"type": "vllm", "args": ["--data-parallel-start-rank=0", "--tensorizer-uri=u"]},
        {"type": "sglang", "args": ["--attn-dp-size=2", "--nccl-port", "1", "--ep-size=2"]},
        {"type": "vllm", "args": ["-pp", "2", "--grpc-port=9000", "--ssl-ciphers=x"]},
        {"type": "vllm", "args": ["--seed=1"], "dataParallel": 2, "tensorParallel": 8, "nodes": 4},
        {"type": "sglang", "args": ["--pp-max-micro-batch-size=2"], "pipelineParallel": 2},
        {"type": "dynamo", "args": ["--served-model-name", "port"]},
        {"type": "custom", "image": "mine", "args": ["--port=$(LLMSCALER_PORT)", "-tp", "2"]},
    ],
)
def test_other_flags_are_accepted(api, engine):
    assert api.deploy(engine=engine)["spec"]["engine"]["args"] == engine["args"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"engine": {"type": "tgi"}}, 'spec.engine.type: .*"vllm", "sglang", "dynamo", "custom"'),
        ({"engine": {"type": "custom"}}, "engine.image: a custom engine has no default image"),
        ({"engine": {"args": ["-dpb", "mp"]}, "elastic": {}}, "llmscaler sets the back end"),
        ({"engine": {"type": "sglang"}, "elastic": {}}, "remove elastic"),
        ({"engine": {"type": "dynamo"}, "elastic": {"backend": "mp"}}, "without Ray"),
        ({"engine": {"type": "sglang"}, "lora": {}}, "remove lora"),
        ({"lora": {"adapters": [{"name": "a", "source": s} for s in "xy"]}}, "Duplicate value"),
        ({"engine": {"nodes": 2}}, "must divide an engine's GPUs, which are tensorParallel x"),
        ({"engine": {"nodes": 3, "tensorParallel": 8}}, "must divide an engine's GPUs"),
        ({"engine": {"nodes": 2, "dataParallel": 3, "tensorParallel": 2}}, "whole ranks"),
        (
            {"engine": {"type": "sglang", "nodes": 2, "pipelineParallel": 3, "tensorParallel": 2}},
            "whole stages",
        ),
        ({"engine": {"pipelineParallel": 2}, "gpu": {"perRank": 1}}, "gpu.perRank is less"),
        ({"engine": {"dataParallel": 2}, "elastic": {}}, "an elastic engine has no fixed shape"),
        ({"engine": {"type": "dynamo", "dataParallel": 2}}, "one rank in one pod"),
        ({"engine": {"pipelineParallel": 2, "args": ["-pp=2"]}}, "use engine.pipelineParallel"),
        ({"engine": {"nodes": 2, "dataParallel": 2, "args": ["-r", "1"]}}, "use engine.nodes"),
    ],
)
def test_an_engine_that_cannot_run_is_refused(api, fields, words):
    with pytest.raises(RefusedError, match=words):
        api.deploy(**fields)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        *((each, "admin routes are never passed") for each in ("/sleep", "/v1/load_lora_adapter")),
        *((each, "should match") for each in ("/*", "/a/.*", "/a/../sleep", "/%73leep", "a")),
    ],
)
def test_an_extra_path_is_plain_and_no_admin_route(api, path, words):
    with pytest.raises(RefusedError, match=f"extraPaths.*{words}"):
        api.deploy(engine={"extraPaths": ["/fine", path]})


def test_extra_paths_are_stored(api):
    paths = ["/invocations", "/v1/jobs/*/result", "/v2/models/m:predict", "/sleepy/"]
    assert api.deploy(engine={"extraPaths": paths})["spec"]["engine"]["extraPaths"] == paths


MODULE = ["python3", "-m", "vllm.entrypoints.openai.api_server"]


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        ({"command": ["/bin/sh", "-c"], "args": ["vllm serve m"]}, "this shell would not pass on"),
        ({"command": ["bash", "-lc", "vllm serve $MODEL --port 8000"]}, "this shell"),
        ({"type": "sglang", "command": ["sh", "-c", "python -m sglang.launch_server"]}, "shell"),
        ({"command": ["vllm", "serve", "m"]}, "runs `vllm serve MODEL` itself"),
        ({"command": ["vllm"], "args": ["--seed=1"]}, "runs `vllm serve MODEL` itself"),
        ({"args": ["m", "--seed=1"]}, "must begin with a flag: put the model in spec.model"),
        ({"args": ["--model", "m"]}, "remove --model, and use spec.model"),
        ({"args": ["--max-model-len 4096"]}, "an item holds a flag and its value"),
        ({"args": ["--seed=1", "-tp 2"]}, "an item holds a flag and its value"),
        ({"type": "sglang", "args": ["--context-length\t8"]}, "a flag and its value"),
        ({"command": MODULE, "args": ["--dtype half"]}, "a flag and its value"),
    ],
)
def test_a_command_that_cannot_start_the_engine_is_refused(api, engine, words):
    with pytest.raises(RefusedError, match=words):
        api.deploy(engine=engine)


@pytest.mark.parametrize(
    "engine",
    [
        {"command": ["sh", "-c", 'exec vllm serve "$@"', "--"], "args": ["--a b"]},
        {"command": ["sh", "-c", "vllm serve m --port 8200"]},
        {"command": ["bash", "/opt/sglang.sh"], "args": ["fast"]},
        {"command": MODULE, "args": ["--model", "m"]},
        {"command": ["vllm", "serve", "--model"]},
        {"args": ["--chat-template", "- {{ text }}", '--hf-overrides={"a": 1}']},
        {"args": ["$(FLAG)"]},
        {"resources": {"requests": {"cpu": 0.5, "memory": "1Gi"}, "limits": {"cpu": 2}}},
    ],
)
def test_what_can_serve_is_accepted(api, engine):
    assert engine.items() <= api.deploy(engine=engine, replicas=0)["spec"]["engine"].items()


@pytest.mark.parametrize("flag", [["-pp", "2"], ["--prefill-context-parallel-size=2"]])
def test_a_parallelism_flag_that_lacks_its_gpus_is_refused(api, flag):
    with pytest.raises(RefusedError, match=r"needs more GPUs than gpu\.perRank"):
        api.deploy(engine={"args": flag}, gpu={"perRank": 1})
    assert api.deploy(engine={"args": flag}, gpu={"perRank": 2}, replicas=0)
