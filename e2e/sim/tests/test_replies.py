"""The simulator's replies, against those of real vLLM."""

import json
import re
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

CAPTURES = Path(__file__).parent / "captures"
# Values that depend on the model, the clock or the release. Their types are still compared.
VARYING = {"id", "created", "root", "content", "system_fingerprint", "version"}
VARYING |= {"prompt_tokens", "total_tokens"}
ADDED_IN_0_33 = {"phase", "epoch", "error", "requested_data_parallel_size"}


def exchanges(*names):
    for name in names:
        for block in (CAPTURES / name).read_text().split(">>> ")[1:]:
            head, _, body = block.partition("\n\n")
            method, path, options, status = re.match(r"(\w+) (\S+) ?(.*)\n<<< (\d+)", head).groups()
            content_type = re.search(r"Content-Type: (.*)", head)
            request = json.loads(options or "{}")
            if "data" in request:
                request["content"] = request.pop("data")
            reply = (int(status), content_type and content_type[1], body)
            yield pytest.param(method, path, request, reply, id=f"{method} {path} {options[:60]}")


def masked(value, key=None):
    if isinstance(value, dict):
        return {k: masked(v, k) for k, v in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    return type(value) if key in VARYING else value


def documents(body):
    lines = [line.removeprefix("data: ") for line in body.splitlines() if line]
    return [line if line == "[DONE]" else masked(json.loads(line)) for line in lines]


def series(text):
    return {
        (family.type, sample.name, frozenset(sample.labels.items()), sample.value)
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if not sample.name.endswith(("_created", "_bucket"))
    }


@pytest.fixture(scope="module")
def pod(new_shared_pod):
    return new_shared_pod().serve(
        "--served-model-name smol sim --max-model-len 2048 --max-num-seqs 1 "
        "--enable-server-load-tracking"
    )


@pytest.mark.parametrize(
    ("method", "path", "options", "real"),
    list(exchanges("endpoints.txt", "scale_elastic_ep.txt", "chat-stream.txt")),
)
def test_a_reply_matches_its_capture(pod, method, path, options, real):
    status, content_type, body = real
    reply = pod.http.request(method, path, **options)
    assert (reply.status_code, reply.headers.get("Content-Type")) == (status, content_type)
    if path == "/metrics":
        return  # this capture has no body
    ours = documents(reply.text)
    if path == "/is_scaling_elastic_ep" and reply.is_success:
        assert [ours[0].pop(key) for key in sorted(ADDED_IN_0_33)] == [None, None, "idle", None]
    if path == "/v1/models":
        del ours[0]["data"][1]  # the second served name
    assert ours == documents(body)


def test_idle_metrics_match_their_capture(new_pod):
    ours = series(new_pod().serve("--served-model-name smol").http.get("/metrics").text)
    real = series((CAPTURES / "metrics-idle.txt").read_text())
    assert ours == real


def test_a_completion_has_exactly_its_tokens_and_takes_its_time(pod):
    started = time.monotonic()
    reply = pod.complete(10).json()
    assert time.monotonic() - started > 0.45
    assert len(reply["choices"][0]["text"].split()) == reply["usage"]["completion_tokens"] == 10
    assert reply["choices"][0]["finish_reason"] == "length"


def test_a_request_waits_for_a_slot_until_another_client_leaves(pod, wait_for):
    first = pod.complete(2000, stream=True)
    wait_for(lambda: pod.metric("num_requests_running") == 1)
    second = pod.complete(2, stream=True)
    wait_for(lambda: pod.metric("num_requests_waiting") == 1)
    assert pod.http.get("/load").json() == {"server_load": 2}
    first.close()
    events = documents(second.read().decode())
    assert [event["choices"][0]["finish_reason"] for event in events[:-1]] == [None, "length"]
    wait_for(lambda: pod.http.get("/load").json() == {"server_load": 0})


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/embeddings", {"model": "sim", "input": ["a", "b"]}, 200),
        ("/v1/chat/completions", {"messages": [{"content": "a"}], "max_tokens": 1}, 200),
        ("/v1/completions", {"model": "other", "prompt": "a"}, 404),
        ("/v1/completions", {"prompt": "a", "max_tokens": 2048}, 400),
        ("/v1/completions", {"model": "sim"}, 400),
    ],
)
def test_statuses(pod, path, body, status):
    assert pod.http.post(path, json=body).status_code == status


def test_the_api_key_guards_only_v1(new_pod):
    pod = new_pod(VLLM_API_KEY="key", SIM_FAIL_COMPLETIONS="1").serve()
    assert pod.complete(1).status_code == 401
    assert pod.http.post("/scale_elastic_ep", json={"new_data_parallel_size": 1}).is_success
    pod.http.headers["Authorization"] = "Bearer key"
    assert pod.http.get("/v1/models").is_success
    assert pod.complete(1).status_code == 500
