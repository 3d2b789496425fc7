"""Closed-loop load on every route of the stand-in's engine, bounded in count and time.

The `openai` client sends it all, with retries off. Each reply is checked word by word.
"""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import cycle, islice, product

from openai import AsyncOpenAI, AsyncStream, DefaultAsyncHttpxClient, omit
from openai.types import Completion
from openai.types.chat import ChatCompletion

from e2e.harness.kubectl import Json
from e2e.harness.load import PAUSE_SECONDS, running
from e2e.real.build import MOE_PATH

MAX_REQUESTS_PER_CLIENT = 2000
REPLY_TIMEOUT_SECONDS = 420
# About 2 to 10 s each.
TOKENS = (40, 200, 90)
PROMPT = "Tell me a long story."


@dataclass
class Reply:
    route: str
    stream: bool
    tokens: int
    may_move: bool = False
    began: float = field(default_factory=time.monotonic)
    ended: float | None = None
    text: str = field(default="", repr=False)
    # As the engine counts them.
    usage: int | None = None
    finish_reason: str | None = None
    error: str | None = None
    # For a piece of the reply, the first included.
    longest_wait: float = 0
    _heard_at: float = field(default_factory=time.monotonic, repr=False)

    @property
    def rank(self) -> str:
        return self.text.strip().partition("t")[0]

    @property
    def whole(self) -> bool:
        rank = r"r\d" if self.may_move else re.escape(self.rank)
        positions = [re.sub(f"^{rank}t", "", word) for word in self.text.split()]
        expected = [str(position + 1) for position in range(self.tokens)]
        ran_to_its_limit = self.finish_reason in ("length", "max_tokens")
        has_every_token = positions == expected and self.usage == self.tokens
        return not self.error and ran_to_its_limit and has_every_token

    def receive(self, text: str | None, finish_reason: str | None) -> None:
        now = time.monotonic()
        self.longest_wait, self._heard_at = max(self.longest_wait, now - self._heard_at), now
        self.text += text or ""
        self.finish_reason = finish_reason or self.finish_reason


async def _complete(client: AsyncOpenAI, reply: Reply) -> None:
    def receive(part: Completion) -> None:
        for choice in part.choices:
            reply.receive(choice.text, choice.finish_reason)
        reply.usage = part.usage.completion_tokens if part.usage else reply.usage

    answer = await client.completions.create(
        model=MOE_PATH,
        prompt=PROMPT,
        max_tokens=reply.tokens,
        stream=reply.stream,
        stream_options={"include_usage": True} if reply.stream else omit,
    )
    if isinstance(answer, Completion):
        receive(answer)
        return
    async with answer:
        async for chunk in answer:
            receive(chunk)


async def _chat(client: AsyncOpenAI, reply: Reply) -> None:
    answer = await client.chat.completions.create(
        model=MOE_PATH,
        messages=[{"role": "user", "content": PROMPT}],
        max_completion_tokens=reply.tokens,
        stream=reply.stream,
        stream_options={"include_usage": True} if reply.stream else omit,
    )
    if isinstance(answer, ChatCompletion):
        reply.receive(answer.choices[0].message.content, answer.choices[0].finish_reason)
        reply.usage = answer.usage.completion_tokens if answer.usage else None
        return
    async with answer:
        async for chunk in answer:
            for choice in chunk.choices:
                reply.receive(choice.delta.content, choice.finish_reason)
            reply.usage = chunk.usage.completion_tokens if chunk.usage else reply.usage


async def _message(client: AsyncOpenAI, reply: Reply) -> None:
    body = {
        "model": MOE_PATH,
        "messages": [{"role": "user", "content": PROMPT}],
        "max_tokens": reply.tokens,
        "stream": reply.stream,
    }
    if not reply.stream:
        message: Json = json.loads(await client.post("/messages", body=body, cast_to=str))
        reply.receive("".join(part["text"] for part in message["content"]), message["stop_reason"])
        reply.usage = message["usage"]["output_tokens"]
        return
    events = await client.post(
        "/messages", body=body, cast_to=object, stream=True, stream_cls=AsyncStream[Json]
    )
    async with events:
        async for event in events:
            if delta := event.get("delta"):
                reply.receive(delta.get("text"), delta.get("stop_reason"))
            reply.usage = event.get("usage", {}).get("output_tokens", reply.usage)


ROUTES: dict[str, Callable[[AsyncOpenAI, Reply], Awaitable[None]]] = {
    "completions": _complete,
    "chat": _chat,
    "messages": _message,
}
KINDS = set(product(ROUTES, (True, False)))


@asynccontextmanager
async def load(
    url: str,
    kinds: Collection[tuple[str, bool]] = KINDS,
    lengths: Sequence[int] = TOKENS,
    *,
    may_move: bool = False,
) -> AsyncIterator[list[Reply]]:
    """One client of each kind sends until the block ends. Their open requests count too."""
    replies: list[Reply] = []
    stop = asyncio.Event()

    async def keep_asking(number: int, route: str, stream: bool) -> None:
        # A proxy named in the environment would not reach the cluster.
        direct = DefaultAsyncHttpxClient(trust_env=False)
        async with AsyncOpenAI(
            base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct
        ) as client:
            for tokens in islice(cycle(lengths), number, number + MAX_REQUESTS_PER_CLIENT):
                if stop.is_set():
                    return
                replies.append(reply := Reply(route, stream, tokens, may_move))
                try:
                    await asyncio.wait_for(ROUTES[route](client, reply), REPLY_TIMEOUT_SECONDS)
                except Exception as error:  # Whatever reaches the caller is a lost request.
                    reply.error = repr(error)
                reply.ended = time.monotonic()
                if not reply.whole:
                    await asyncio.sleep(PAUSE_SECONDS)

    async with running((keep_asking(n, *kind) for n, kind in enumerate(sorted(kinds))), stop):
        yield replies
