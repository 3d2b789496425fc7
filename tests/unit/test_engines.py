"""How each engine but vLLM is started, probed and read."""

import json

import httpx
import pytest

from llmscaler.api.sidecar import API_KEY_ENV
from llmscaler.api.spec import Spec
from llmscaler.engines import ENGINES
from llmscaler.engines.base import EngineError, Gauges, ProbeRefusedError
from llmscaler.engines.probe import probe
from llmscaler.engines.runtimes.ray import Ray
from tests.unit.test_manifests import build, env

KEY = {"name": "secret", "key": "key"}


def containers(elastic=None, **engine):
    return build(Spec.model_validate({"model": "org/m", "engine": engine, "elastic": elastic}))[1:]


def launched(container):
    return container["command"][container["command"].index("--") + 1 :]


def test_a_custom_engine_starts_as_the_spec_says_with_no_python():
    args = ["--port=$(LLMSCALER_PORT)", "; rm -rf *"]
    engine, _ = containers(type="custom", image="mine", args=args)
    assert (engine["image"], engine.get("command"), engine["args"]) == ("mine", None, args)
    assert env(engine).items() >= {("LLMSCALER_PORT", "8200"), ("LLMSCALER_MODEL", "org/m")}
    assert "preStop" in engine["lifecycle"]
    assert containers(type="custom", image="mine", command=["serve"])[0]["command"] == ["serve"]


@pytest.mark.parametrize("kind", ["sglang", "dynamo", "custom"])
def test_the_proxy_gets_the_key(kind):
    _, sidecar = containers(type=kind, image="any", apiKeySecretRef=KEY)
    assert env(sidecar)[API_KEY_ENV] == {"secretKeyRef": KEY}


def test_sglang_listens_on_loopback_and_exports_metrics():
    engine, _ = containers(type="sglang", tensorParallel=2, args=["--mem-fraction-static=0.8"])
    assert launched(engine) == [
        *("sglang", "serve", "--model-path=org/m", "--host=127.0.0.1", "--port=8200"),
        *("--tp-size=2", "--enable-metrics", "--mem-fraction-static=0.8"),
    ]


def test_dynamos_worker_gets_the_engines_flags_and_its_frontend_the_servers():
    engine, _ = containers(type="dynamo", elastic={"maxRanksPerEngine": 4})
    worker = launched(engine)
    assert worker[:5] == ["python3", "-m", "dynamo.vllm", "--model", "org/m"]
    flags = {word.partition("=")[0] for word in worker}
    assert "--elastic-ep-max-dp-size=4" in worker
    assert not flags & {"--host", "--port", "--api-server-count"}
    [beside] = [word for word in engine["command"] if word.startswith("--beside=")]
    assert "--http-host=127.0.0.1" in json.loads(beside.partition("=")[2])


@pytest.mark.parametrize("value", ["-5", "-1e308", "1e308", "9" * 400, "1 " + "9" * 400])
@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("vllm", ["num_requests_waiting", "kv_cache_usage_perc", "prompt_tokens_total"]),
        ("sglang", ["num_queue_reqs", "token_usage", "realtime_tokens_total"]),
    ],
)
def test_an_impossible_gauge_is_unknown(kind, names, value):
    def read(last):
        return ENGINES[kind].gauges(
            "".join(
                f'{kind}:{name}{{engine="{rank}",dp_rank="{rank}"}} {each}\n'
                for name in names
                for rank, each in enumerate([1, last])
            ),
            2,
        )

    assert (read(0), read(value)) == (Gauges(1, 0.5, 1), Gauges())
    assert read(50) == Gauges(51, None, 51)


@pytest.mark.parametrize("reply", ["[" * 100_000, "null", '{"data": [1]}'], ids=len)
async def test_garbage_fails_a_probe_and_a_look_at_ray(reply):
    transport = httpx.MockTransport(lambda _: httpx.Response(200, text=reply))
    async with httpx.AsyncClient(transport=transport, base_url="http://engine") as client:
        with pytest.raises(EngineError, match="cannot read"):
            await probe(client, "generate", ENGINES["vllm"])
        with pytest.raises(EngineError, match="cannot read"):
            await Ray().read_placement(client)


def test_sglangs_queue_is_counted_once_for_each_scheduler():
    page = """
sglang:num_queue_reqs{dp_rank="0",tp_rank="0",priority=""} 3
sglang:num_queue_reqs{dp_rank="0",tp_rank="1",priority=""} 3
sglang:num_queue_reqs{dp_rank="0",tp_rank="1",priority="7"} 1
sglang:num_queue_reqs{dp_rank="1",tp_rank="2",priority=""} 2
sglang:token_usage{dp_rank="0"} 0.5
sglang:token_usage{dp_rank="1"} 0.25
sglang:realtime_tokens_total{mode="decode"} 40
sglang:realtime_tokens_total{mode="prefill_compute"} 2
"""
    assert ENGINES["sglang"].gauges(page, 1) == Gauges(5, 0.375, tokens=42, generated=40)
    assert ENGINES["sglang"].gauges("", 1) == Gauges()


@pytest.mark.parametrize(
    ("kind", "reply", "words"),
    [
        ("http", '{"status":"healthy","endpoints":[],"instances":[]}', "no worker yet"),
        ("generate", '{"object":"list","data":[]}', "no model yet"),
    ],
)
async def test_dynamos_frontend_alone_does_not_pass_a_probe(kind, reply, words):
    frontend = httpx.MockTransport(lambda _: httpx.Response(200, text=reply))
    async with httpx.AsyncClient(transport=frontend, base_url="http://127.0.0.1") as client:
        with pytest.raises(EngineError, match=words):
            await probe(client, kind, ENGINES["dynamo"])


@pytest.mark.parametrize(
    ("kind", "name", "running"),
    [("vllm", "num_requests_running", 5), ("sglang", "num_running_reqs", 12)],
)
def test_running_requests_are_summed_over_live_ranks(kind, name, running):
    page = "".join(
        f'{kind}:{name}{{engine="{rank}",dp_rank="{rank}"}} {value}\n'
        for rank, value in enumerate([2, 3, 7])
    )
    assert ENGINES[kind].gauges(page, 2) == Gauges(running=running)


@pytest.mark.parametrize("status", [302, 401, 404, 429, 503])
@pytest.mark.parametrize("kind", ["http", "generate"])
async def test_a_refused_probe_tells_the_status(kind, status):
    engine = httpx.MockTransport(lambda _: httpx.Response(status))
    async with httpx.AsyncClient(transport=engine, base_url="http://127.0.0.1") as client:
        with pytest.raises(ProbeRefusedError) as refused:
            await probe(client, kind, ENGINES["vllm"])
    assert refused.value.status == status


@pytest.mark.parametrize(
    ("release", "backend", "keeps"),
    [("0.35.0", "mooncake_ep", True), ("0.33.0", "mooncake_ep", False), ("0.35.0", "pplx", False)],
)
async def test_mooncake_keeps_requests_through_a_resize(release, backend, keeps):
    engine = httpx.MockTransport(lambda _: httpx.Response(200, json={"version": release}))
    settings = ENGINES["vllm"].resize_settings([f"--all2all-backend={backend}"], {})
    async with httpx.AsyncClient(transport=engine, base_url="http://127.0.0.1") as client:
        assert (await ENGINES["vllm"].resize_capabilities(client, settings)).keeps_requests is keeps
