"""The OpenAI routes."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress

from aiohttp import web

from e2e.sim.engine import replies, vocabulary
from e2e.sim.engine.core import Engine, Output
from e2e.sim.engine.lora import Adapters
from e2e.sim.engine.profile import Profile
from e2e.sim.engine.replies import Body, ChatShape, Shape, TextShape
from e2e.sim.engine.wire import ApiError, compact, json_reply, read_json

DEFAULT_COMPLETION_TOKENS = 16
EMBEDDING = [0.5, -0.5, 0.5, -0.5]


class Inference:
    def __init__(self, engine: Engine, profile: Profile) -> None:
        self._engine = engine
        self._flags = engine.flags
        self._model: str = engine.flags.served_model_name[0]
        self.adapters = Adapters(engine.flags.served_model_name, engine.settings.load_seconds)
        self._fingerprint = f"vllm-{profile.version}-sim"

    async def models(self, request: web.Request) -> web.Response:
        flags = self._flags
        names = flags.served_model_name
        cards = [replies.model_card(name, flags.model, flags.max_model_len) for name in names]
        cards += [
            replies.model_card(name, source, flags.max_model_len) | {"parent": self._model}
            for name, source in self.adapters.sources.items()
        ]
        return json_reply({"object": "list", "data": cards})

    async def completions(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request, required="prompt")
        max_tokens = body.get("max_tokens", DEFAULT_COMPLETION_TOKENS)
        return await self._answer(request, body, TextShape(), _tokens(body["prompt"]), max_tokens)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request, required="messages")
        max_tokens = body.get("max_completion_tokens") or body.get("max_tokens")
        ids = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
        prompt = _tokens(ids or body["messages"])
        return await self._answer(request, body, ChatShape(), prompt, max_tokens)

    async def detokenize(self, request: web.Request) -> web.Response:
        words = _tokens((await self._read(request, required="tokens"))["tokens"])
        return json_reply({"prompt": "".join(f" {word}" for word in words)})

    async def embeddings(self, request: web.Request) -> web.Response:
        inputs = (await self._read(request, required="input"))["input"]
        async with aclosing(self._generate(request, _tokens(inputs), 1)) as outputs:
            await anext(outputs)
        count = len(inputs) if isinstance(inputs, list) else 1
        data = [{"index": i, "object": "embedding", "embedding": EMBEDDING} for i in range(count)]
        envelope = replies.envelope("embd", "list", self._model)
        return json_reply(
            envelope | {"data": data, "usage": replies.usage(len(_tokens(inputs)), 0)}
        )

    async def _read(self, request: web.Request, required: str) -> Body:
        body = await read_json(request)
        if not isinstance(body, dict) or not body.get(required):
            raise ApiError(400, f"1 validation error:\n  {required}: Field required")
        if body.get("stream_options") and not body.get("stream"):
            raise ApiError(400, "stream_options needs stream=true", param="stream_options")
        known = (*self._flags.served_model_name, *self.adapters.sources)
        if (model := body.get("model")) and model not in known:
            aliases = ", ".join(self._flags.served_model_name)
            message = f"The model `{model}` does not exist. Valid aliases: {aliases}."
            raise ApiError(404, message, "NotFoundError", "model")
        return body

    def _generate(
        self, request: web.Request, prompt: list[str], max_tokens: int
    ) -> AsyncGenerator[Output]:
        rank = None
        with suppress(KeyError, ValueError):
            rank = int(request.headers["X-data-parallel-rank"])
        return self._engine.generate(prompt, max_tokens, rank)

    async def _answer(
        self, request: web.Request, body: Body, shape: Shape, prompt: list[str], max_tokens: object
    ) -> web.StreamResponse:
        prompt_tokens = len(prompt)
        room = self._flags.max_model_len - prompt_tokens
        max_tokens = room if max_tokens is None else max_tokens
        if not isinstance(max_tokens, int) or not 1 <= max_tokens <= room:
            message = f"max_tokens must be from 1 to {room}, got {max_tokens}."
            raise ApiError(400, message, "BadRequestError", "max_tokens")
        self._engine.check_alive()
        async with aclosing(self._generate(request, prompt, max_tokens)) as outputs:
            ids = [*map(vocabulary.id_of, prompt)] if body.get("return_token_ids") else None
            if not body.get("stream"):
                whole = self._whole(shape, [o async for o in outputs], prompt_tokens)
                return json_reply(shape.with_prompt(whole, ids) if ids else whole)
            with_usage = (body.get("stream_options") or {}).get("include_usage", False)
            chunks = self._chunks(shape, outputs, prompt_tokens, with_usage, ids)
            return await _stream(request, chunks)

    def _whole(self, shape: Shape, outputs: list[Output], prompt_tokens: int) -> Body:
        texts = [output.text for output in outputs if output.text]
        return replies.envelope(shape.id_prefix, shape.whole_object, self._model) | {
            "choices": [shape.whole_choice(Output("".join(texts), outputs[-1].finish_reason))],
            "system_fingerprint": self._fingerprint,
            "usage": replies.usage(prompt_tokens, len(texts)),
        }

    async def _chunks(
        self,
        shape: Shape,
        outputs: AsyncIterator[Output],
        prompt_tokens: int,
        with_usage: bool,
        prompt_ids: list[int] | None,
    ) -> AsyncIterator[Body]:
        envelope = replies.envelope(shape.id_prefix, shape.chunk_object, self._model)
        tokens = 0
        async for output in outputs:
            choice = shape.chunk_choice(output)
            if prompt_ids:
                choice["token_ids"] = output.token_ids
            chunks = [*([] if tokens else shape.opening()), {"choices": [choice]}]
            if prompt_ids and not tokens:
                chunks[0] = shape.with_prompt(chunks[0], prompt_ids)
            tokens += bool(output.text)
            for chunk in chunks:
                yield envelope | chunk
        if with_usage:
            usage = replies.usage(prompt_tokens, tokens)
            yield envelope | {
                "choices": [],
                "usage": usage,
                "system_fingerprint": self._fingerprint,
            }


async def _stream(request: web.Request, chunks: AsyncIterator[Body]) -> web.StreamResponse:
    """The 200 goes out first, so any later failure is an event, followed by the usual [DONE]."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})

    async def send(data: str) -> None:
        await response.write(f"data: {data}\n\n".encode())

    with suppress(ConnectionError):
        await response.prepare(request)
        try:
            async for chunk in chunks:
                await send(compact(chunk))
        except ApiError as error:
            await send(json.dumps(error.body))
        await send("[DONE]")
    return response


def _tokens(prompt: object) -> list[str]:
    """One token a word."""
    if isinstance(prompt, list):
        return [token for part in prompt for token in _tokens(part)]
    if isinstance(prompt, dict):
        return _tokens(prompt.get("content") or prompt.get("text", ""))
    return [vocabulary.word_of(prompt)] if isinstance(prompt, int) else str(prompt).split()
