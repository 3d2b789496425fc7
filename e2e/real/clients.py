"""Closed-loop load from the `openai` client with retries off, bounded in count and time."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import cycle, islice

from openai import AsyncOpenAI, DefaultAsyncHttpxClient, omit
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from e2e.harness.load import PAUSE_SECONDS
from e2e.real.build import MODEL_PATH

MAX_CLIENTS = 32
MAX_REQUESTS_PER_CLIENT = 500
REPLY_TIMEOUT_SECONDS = 180
# Of several lengths, so that the requests on a pod do not all end together.
TOKENS = (64, 80, 96)


@dataclass
class Request:
    stream: bool
    tokens: int
    began: float
    ended: float | None = None
    received: int = 0
    finish_reason: str | None = None
    error: str | None = None

    @property
    def whole(self) -> bool:
        return not self.error and self.received == self.tokens and self.finish_reason == "length"

    def open_at(self, moment: float) -> bool:
        return self.began <= moment and (self.ended is None or moment < self.ended)

    def receive(self, part: ChatCompletion | ChatCompletionChunk, *, lists_tokens: bool) -> None:
        for choice in part.choices:
            self.received += len(getattr(choice, "token_ids", None) or [])
            self.finish_reason = choice.finish_reason
        if part.usage and not lists_tokens:
            self.received = part.usage.completion_tokens


class Clients:
    """Each has one connection, which it keeps alive, and so stays with one pod."""

    def __init__(self, url: str, api_key: str, lists_tokens: bool) -> None:
        self.requests: list[Request] = []
        self._url = url
        self._api_key = api_key
        self._lists_tokens = lists_tokens
        self._tasks: list[asyncio.Task[None]] = []
        self._stopping = False

    @classmethod
    @asynccontextmanager
    async def of(
        cls, url: str, *, api_key: str = "none", lists_tokens: bool = True
    ) -> AsyncIterator["Clients"]:
        """They send until the block ends. It then waits for the open requests, which count too."""
        clients = cls(url, api_key, lists_tokens)
        try:
            yield clients
            clients._stopping = True
            await asyncio.gather(*clients._tasks)
        finally:
            for task in clients._tasks:
                task.cancel()
            await asyncio.gather(*clients._tasks, return_exceptions=True)

    def __len__(self) -> int:
        return len(self._tasks)

    def lost(self) -> list[Request]:
        return [request for request in self.requests if not request.whole]

    def both_kinds_served(self, since: float) -> bool:
        kinds = {each.stream for each in self.requests if each.whole and each.began >= since}
        return kinds == {True, False}

    def add(self, *, stream: bool) -> None:
        assert len(self) < MAX_CLIENTS, f"{MAX_CLIENTS} clients were not enough"
        self._tasks.append(asyncio.create_task(self._keep_asking(len(self), stream=stream)))

    async def _keep_asking(self, number: int, *, stream: bool) -> None:
        # A proxy named in the environment would not reach the cluster.
        direct = DefaultAsyncHttpxClient(trust_env=False)
        async with AsyncOpenAI(
            base_url=f"{self._url}/v1", api_key=self._api_key, max_retries=0, http_client=direct
        ) as client:
            for tokens in islice(cycle(TOKENS), number, number + MAX_REQUESTS_PER_CLIENT):
                if self._stopping:
                    return
                request = Request(stream, tokens, began=time.monotonic())
                self.requests.append(request)
                try:
                    await asyncio.wait_for(self._ask(client, request), REPLY_TIMEOUT_SECONDS)
                except Exception as error:  # Whatever reaches the caller is a lost request.
                    request.error = repr(error)
                request.ended = time.monotonic()
                if not request.whole:
                    await asyncio.sleep(PAUSE_SECONDS)

    async def _ask(self, client: AsyncOpenAI, request: Request) -> None:
        # Never end early. vLLM can also list its tokens; of another engine we have only its count.
        options = {"ignore_eos": True} | ({"return_token_ids": True} if self._lists_tokens else {})
        asks_for_usage = request.stream and not self._lists_tokens
        reply = await client.chat.completions.create(
            model=MODEL_PATH,
            messages=[{"role": "user", "content": "Tell me a long story."}],
            max_completion_tokens=request.tokens,
            stream=request.stream,
            stream_options={"include_usage": True} if asks_for_usage else omit,
            extra_body=options,
        )
        if isinstance(reply, ChatCompletion):
            request.receive(reply, lists_tokens=self._lists_tokens)
            return
        async with reply:
            async for chunk in reply:
                request.receive(chunk, lists_tokens=self._lists_tokens)
