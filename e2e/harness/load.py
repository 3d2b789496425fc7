"""Closed-loop load from keep-alive clients that never retry, bounded in count and time."""

import asyncio
import json
import random
import re
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp

MAX_REQUESTS = 50_000
MAX_SECONDS = 900
REPLY_TIMEOUT_SECONDS = 120
# After a loss, so that a refused connection does not count thousands of times a second.
PAUSE_SECONDS = 0.2


@dataclass(frozen=True)
class Reply:
    # Why it is not whole; None if it is.
    fault: str | None
    # The longest wait for a token of a stream, the first included.
    longest_wait: float = 0
    # The same, after the first.
    longest_gap: float = 0
    ended: float = field(default_factory=time.monotonic)


@dataclass
class Tally:
    sent: int = 0
    replies: list[Reply] = field(default_factory=list)

    @property
    def faults(self) -> list[str]:
        return [reply.fault for reply in self.replies if reply.fault]

    @property
    def longest_wait(self) -> float:
        return max(reply.longest_wait for reply in self.replies)


async def complete(
    session: aiohttp.ClientSession,
    url: str,
    tokens: int,
    *,
    stream: bool = True,
    prompt: str = "Hello",
) -> Reply:
    """A reply is whole only with all its tokens and a normal finish_reason: cut ones are 200s."""
    body = {"model": "sim", "prompt": prompt, "max_tokens": tokens, "stream": stream}
    got, finish, ids = 0, None, set[str]()
    last_token, waits = time.monotonic(), list[float]()
    try:
        async with session.post(f"{url}/v1/completions", json=body) as response:
            if response.status != 200:
                return Reply(f"status {response.status}: {(await response.text())[:200]}")
            if stream:
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        event = json.loads(line[6:])
                        finish = event["choices"][0]["finish_reason"]
                        got += 1
                        ids.add(event["id"])
                        if fault := _fault_in(event["choices"][0], got, ids):
                            return Reply(fault)
                        waits.append(time.monotonic() - last_token)
                        last_token = time.monotonic()
            else:
                whole = await response.json()
                got, finish = (
                    whole["usage"]["completion_tokens"],
                    whole["choices"][0]["finish_reason"],
                )
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
        return Reply(f"{type(error).__name__} after {got} of {tokens} tokens: {error}")
    if got != tokens or finish not in ("length", "stop"):
        return Reply(f"{got} of {tokens} tokens, finish_reason {finish}")
    return Reply(None, max(waits, default=0), max(waits[1:], default=0))


def _fault_in(choice: dict[str, Any], position: int, ids: set[str]) -> str | None:
    """The simulator's words hold their position."""
    word = re.fullmatch(r" r\d+t(\d+)", choice["text"])
    if word and int(word[1]) != position:
        return f"token {position} is{word[0]}"
    if choice.get("token_ids") or choice.get("prompt_token_ids"):
        return "token ids that nobody asked for"
    return f"the id changed at token {position}" if len(ids) > 1 else None


def new_session() -> aiohttp.ClientSession:
    """One connection, kept alive. aiohttp never repeats a POST."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=1),
        timeout=aiohttp.ClientTimeout(total=REPLY_TIMEOUT_SECONDS),
    )


async def complete_once(
    url: str, tokens: int, *, stream: bool = True, prompt: str = "Hello"
) -> Reply:
    async with new_session() as session:
        return await complete(session, url, tokens, stream=stream, prompt=prompt)


@asynccontextmanager
async def load(
    url: str,
    clients: int = 6,
    tokens: Sequence[int] = (10, 30, 60),
    streamed: float = 0.7,
    seconds: float = MAX_SECONDS,
    think_seconds: float = 0,
) -> AsyncIterator[Tally]:
    """Sends until the block ends, then waits for the open requests, which count too."""
    tally, stop = Tally(), asyncio.Event()
    deadline = time.monotonic() + seconds

    async def client(seed: int) -> None:
        dice = random.Random(seed)
        async with new_session() as session:
            while not stop.is_set() and tally.sent < MAX_REQUESTS and time.monotonic() < deadline:
                tally.sent += 1
                stream = dice.random() < streamed
                reply = await complete(session, url, dice.choice(tokens), stream=stream)
                tally.replies.append(reply)
                await asyncio.sleep(max(think_seconds, PAUSE_SECONDS if reply.fault else 0))

    async with running(map(client, range(clients)), stop):
        yield tally


@asynccontextmanager
async def running(
    clients: Iterable[Coroutine[None, None, None]], stop: asyncio.Event
) -> AsyncIterator[None]:
    """At the block's end, sets `stop` and waits for the clients. An error cancels them."""
    tasks = [asyncio.create_task(client) for client in clients]
    try:
        yield
        stop.set()
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
