"""The smallest real request that proves an OpenAI-compatible server works."""

import io
import wave
from http import HTTPStatus

import httpx

from llmscaler.api.base import Json
from llmscaler.api.spec import Probe
from llmscaler.engines.base import (
    RANK_HEADER,
    UNREADABLE,
    Engine,
    EngineError,
    HasFrontend,
    ProbeRefusedError,
)

MOST_MODELS, MAX_FIELD_LENGTH = 32, 256

_MODEL_FIELDS = ("id", "object", "owned_by", "root", "parent", "max_model_len", "context_window")
_TRANSCRIPTIONS = "/v1/audio/transcriptions"
_PATHS: dict[Probe, str] = {
    "generate": "/v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
}
# By path, in the order in which they are tried: the request, and the field of the response that
# holds the results.
_REQUESTS: dict[str, tuple[Json, str]] = {
    "/v1/completions": ({"prompt": "Hello", "max_tokens": 1}, "choices"),
    "/v1/embeddings": ({"input": "Hello"}, "data"),
    "/classify": ({"input": "Hello"}, "data"),
    "/pooling": ({"input": "Hello"}, "data"),
    _TRANSCRIPTIONS: ({"max_completion_tokens": "1"}, "text"),
    "/v1/rerank": ({"query": "Hello", "documents": ["Hello"]}, "results"),
    # Other spellings.
    "/v1/classify": ({"input": "Hello"}, "data"),
    "/v1/pooling": ({"input": "Hello"}, "data"),
}
# How an engine says that a route is not for this model.
_UNSUITED = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.METHOD_NOT_ALLOWED,
    HTTPStatus.UNPROCESSABLE_ENTITY,
    HTTPStatus.NOT_IMPLEMENTED,
)


async def probe(
    client: httpx.AsyncClient, kind: Probe, engine: Engine, rank: str | None = None
) -> list[Json] | None:
    """Returns the models that the engine lists, if the probe has asked."""
    if kind == "http":
        page = _check(await client.get("/health")).content
        if isinstance(engine, HasFrontend) and engine.lacks_worker(page):
            raise EngineError("the engine has no worker yet")
        return None
    try:
        # The served name need not be spec.model: the user's flags can change it.
        if not (models := _check(await client.get("/v1/models")).json()["data"]):
            raise EngineError("the engine lists no model yet")
        response = _check(await _ask_any(client, _PATHS[kind], models[0]["id"], rank))
        finish_reason = _finish_reason(response)
        cards = [_lasting_fields(model) for model in models[:MOST_MODELS]]
    except UNREADABLE as error:
        raise EngineError(f"the {kind} probe got a reply that it cannot read") from error
    if finish_reason in ("abort", "error"):
        raise EngineError(f"the {kind} probe ended with finish_reason {finish_reason}")
    return cards


def _lasting_fields(model: Json) -> Json:
    """They are stored in the status, so they must be small, and the same on every engine."""
    return {
        name: value
        for name in _MODEL_FIELDS
        if isinstance(value := model.get(name), str | int) and len(str(value)) <= MAX_FIELD_LENGTH
    }


async def _ask_any(
    client: httpx.AsyncClient, path: str, model: str, rank: str | None
) -> httpx.Response:
    """An engine may have only the routes that suit its model, so a 404 leads to the others."""
    refusal = await _ask(client, path, model, rank)
    if refusal.status_code != HTTPStatus.NOT_FOUND:
        return refusal
    for other in (each for each in _REQUESTS if each != path):
        response = await _ask(client, other, model, rank)
        if response.status_code not in _UNSUITED:
            return response
        if refusal.status_code == HTTPStatus.NOT_FOUND != response.status_code:
            # It says more than a 404 does.
            refusal = response
    return refusal


async def _ask(
    client: httpx.AsyncClient, path: str, model: str, rank: str | None
) -> httpx.Response:
    body = {"model": model, **_REQUESTS[path][0]}
    if path == _TRANSCRIPTIONS:
        return await client.post(path, data=body, files={"file": ("probe.wav", _silence())})
    return await client.post(path, json=body, headers={RANK_HEADER: rank} if rank else None)


def _silence() -> bytes:
    """Half a second of it."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(16_000))
    return file.getvalue()


def _finish_reason(response: httpx.Response) -> object:
    """Raises if the response holds no result."""
    path, body = response.request.url.path, response.json()
    # SGLang's reranking answers with the bare list.
    results = body if isinstance(body, list) else body[_REQUESTS[path][1]]
    if path == _TRANSCRIPTIONS and isinstance(results, str):
        return None
    return results[0].get("finish_reason")


def _check(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    has_key = "Authorization" in response.request.headers
    hints = {
        401: "it expects another API key" if has_key else "set engine.apiKeySecretRef",
        404: "does health.probe suit the model?",
    }
    detail = hints.get(response.status_code, response.text[:200])
    message = f"{response.request.url.path} answered {response.status_code}: {detail}"
    raise ProbeRefusedError(message, response.status_code)
