"""Which request proves that an engine works, by the routes that it has."""

import io
import wave

import httpx
import pytest

from llmscaler.engines import ENGINES
from llmscaler.engines.base import EngineError, ProbeRefusedError
from llmscaler.engines.probe import probe

SPEECH = "/v1/audio/transcriptions"
DATA = (200, {"data": [{"index": 0}]})


async def ask(routes, kind="generate", **options):
    """The requests that the probe made."""
    routes, seen = {"/v1/models": (200, {"data": [{"id": "m"}]}), **routes}, []

    def answer(request):
        seen.append(request)
        status, body = routes.get(request.url.path, (404, {}))
        return httpx.Response(status, json=body)

    engine = httpx.MockTransport(answer)
    async with httpx.AsyncClient(
        transport=engine, base_url="http://127.0.0.1", **options
    ) as client:
        await probe(client, kind, ENGINES["vllm"])
    return seen


@pytest.mark.parametrize("reply", [{"results": [{"index": 0}]}, [{"index": 0, "score": 0.5}]])
async def test_a_reranking_is_read_in_vllms_form_and_in_sglangs(reply):
    seen = await ask({"/v1/rerank": (200, reply)}, "rerank")
    assert [each.url.path for each in seen] == ["/v1/models", "/v1/rerank"]


@pytest.mark.parametrize(
    "path", ["/v1/embeddings", "/classify", "/pooling", "/v1/classify", "/v1/pooling"]
)
async def test_a_pooling_model_is_probed_on_the_route_that_it_has(path):
    assert (await ask({path: DATA}))[-1].url.path == path


async def test_a_speech_model_is_sent_a_sound():
    request = (await ask({SPEECH: (200, {"text": ""})}))[-1]
    assert request.headers["Content-Type"].startswith("multipart/form-data")
    with wave.open(io.BytesIO(request.content[request.content.index(b"RIFF") :])) as sound:
        assert sound.getnframes() / sound.getframerate() == 0.5


async def test_a_route_that_does_not_suit_the_model_is_passed_over():
    assert (await ask({"/classify": (400, {}), "/pooling": DATA}))[-1].url.path == "/pooling"


@pytest.mark.parametrize(
    ("routes", "status", "words"),
    [
        ({}, 404, "/v1/completions answered 404"),
        ({"/v1/completions": (500, "dead"), "/pooling": DATA}, 500, "dead"),
        ({"/v1/completions": (400, "wrong"), "/pooling": DATA}, 400, "wrong"),
        ({"/classify": (500, "dead"), "/pooling": DATA}, 500, "/classify answered 500"),
        ({SPEECH: (400, "install vllm[audio]")}, 400, "install vllm"),
    ],
)
async def test_another_route_never_hides_a_failure(routes, status, words):
    with pytest.raises(ProbeRefusedError, match=words) as refused:
        await ask(routes)
    assert refused.value.status == status


@pytest.mark.parametrize(
    ("path", "reply"), [("/v1/rerank", []), ("/pooling", {"data": []}), (SPEECH, {"text": None})]
)
async def test_a_reply_with_no_result_fails(path, reply):
    with pytest.raises(EngineError, match="cannot read"):
        await ask({path: (200, reply)})


@pytest.mark.parametrize(
    ("headers", "hint"),
    [({}, "set engine.apiKeySecretRef"), ({"Authorization": "Bearer k"}, "another API key")],
)
async def test_the_advice_on_a_401_depends_on_whether_a_key_was_sent(headers, hint):
    with pytest.raises(ProbeRefusedError, match=hint):
        await ask({"/v1/models": (401, {})}, headers=headers)
