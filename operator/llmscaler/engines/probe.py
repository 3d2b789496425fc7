"""The smallest real request that proves an OpenAI-compatible server works."""

import httpx

from llmscaler.api.base import Json
from llmscaler.api.spec import Probe
from llmscaler.engines import dynamo
from llmscaler.engines.base import UNREADABLE, EngineError, ProbeRefusedError

# Per probe: the path, the request, and the field of the reply that must not be empty.
_REQUESTS: dict[Probe, tuple[str, Json, str]] = {
    "generate": ("/v1/completions", {"prompt": "Hello", "max_tokens": 1}, "choices"),
    "embed": ("/v1/embeddings", {"input": "Hello"}, "data"),
    "rerank": ("/v1/rerank", {"query": "Hello", "documents": ["Hello"]}, "results"),
}


async def probe(client: httpx.AsyncClient, kind: Probe) -> None:
    if kind == "http":
        if dynamo.lacks_worker(_check(await client.get("/health")).content):
            raise EngineError("the engine has no worker yet")
        return
    path, body, field = _REQUESTS[kind]
    try:
        # The served name need not be spec.model: the user's flags can change it.
        if not (models := _check(await client.get("/v1/models")).json()["data"]):
            raise EngineError("the engine lists no model yet")
        model = models[0]["id"]
        result = _check(await client.post(path, json={"model": model, **body})).json()[field][0]
        finish_reason = result.get("finish_reason")
    except UNREADABLE as error:
        raise EngineError(f"the {kind} probe got a reply that it cannot read") from error
    if finish_reason in ("abort", "error"):
        raise EngineError(f"the {kind} probe ended with finish_reason {finish_reason}")


def _check(reply: httpx.Response) -> httpx.Response:
    if reply.is_success:
        return reply
    hints = {401: "set engine.apiKeySecretRef", 404: "does health.probe suit the model?"}
    detail = hints.get(reply.status_code, reply.text[:200])
    message = f"{reply.request.url.path} answered {reply.status_code}: {detail}"
    raise ProbeRefusedError(message, reply.status_code)
