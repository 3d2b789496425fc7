"""Streaming clients that time each reply and never retry. Their load is bounded in time."""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp

from e2e.harness.load import PAUSE_SECONDS

MAX_SECONDS = 300
TIMEOUT = aiohttp.ClientTimeout(total=180, sock_connect=5)

# The second at which a request is sent, and the tokens that it asks for.
Arrival = tuple[float, int]


@dataclass
class Reply:
    sent: float = field(default_factory=time.monotonic)
    first_token: float | None = None
    # None unless it came with all its tokens and a normal finish_reason.
    completed: float | None = None
    model: str | None = None


def lost(replies: Iterable[Reply]) -> int:
    return sum(reply.completed is None for reply in replies)


def session(*, keep_alive: bool) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, force_close=not keep_alive)
    return aiohttp.ClientSession(connector=connector, timeout=TIMEOUT)


async def ask(client: aiohttp.ClientSession, url: str, tokens: int, prompt: str = "Hello") -> Reply:
    body = {"model": "sim", "prompt": prompt, "max_tokens": tokens, "stream": True}
    reply, got, finish = Reply(), 0, None
    with suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError):
        async with client.post(f"{url}/v1/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    reply.model, finish = chunk["model"], chunk["choices"][0]["finish_reason"]
                    reply.first_token = reply.first_token or time.monotonic()
                    got += 1
        if (got, finish) == (tokens, "length"):
            reply.completed = time.monotonic()
    return reply


@asynccontextmanager
async def closed_loop(
    url: str, clients: int, tokens: Sequence[int], *, keep_alive: bool
) -> AsyncIterator[list[Reply]]:
    """Each client asks again as soon as it is answered. Open requests finish after the block."""
    replies: list[Reply] = []
    deadline = time.monotonic() + MAX_SECONDS

    async def keep_asking(dice: random.Random) -> None:
        async with session(keep_alive=keep_alive) as client:
            while time.monotonic() < deadline:
                replies.append(reply := await ask(client, url, dice.choice(tokens)))
                if not reply.completed:
                    await asyncio.sleep(PAUSE_SECONDS)

    async with asyncio.TaskGroup() as group:
        for seed in range(clients):
            group.create_task(keep_asking(random.Random(seed)))
        yield replies
        deadline = 0


async def open_loop(
    send: Callable[[int], Awaitable[Reply]], arrivals: Iterable[Arrival]
) -> list[Reply]:
    """Sends each request on time, whatever became of the others."""
    began = time.monotonic()
    replies: list[Reply] = []

    async def one(tokens: int) -> None:
        replies.append(await send(tokens))

    async with asyncio.TaskGroup() as group:
        for second, tokens in arrivals:
            if second > MAX_SECONDS:
                break
            # Even a sleep of 0 takes a turn of the loop, and a busy loop would never catch up.
            if (early := began + second - time.monotonic()) > 0:
                await asyncio.sleep(early)
            group.create_task(one(tokens))
    return replies
