"""Keeps a request's body if it may have to be sent twice, and streams it otherwise."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import ExitStack

from aiohttp import StreamReader, web

from llmscaler.sidecar.valve import OverflowedError, Valve

# No more than a connection buffers anyway.
SMALL_BYTES = 64 * 1024

Body = bytes | AsyncIterable[bytes] | None


async def read_body(request: web.BaseRequest, valve: Valve, kept: ExitStack) -> Body:
    """What is kept counts against the valve's bytes until `kept` is closed."""
    if not request.body_exists:
        return None
    if request.content_length is not None and request.content_length < SMALL_BYTES:
        return await request.content.read()
    if valve.is_open and not valve.unsteady:
        return request.content
    chunks = []
    while chunk := await request.content.readany():
        chunks.append(chunk)
        try:
            kept.enter_context(valve.keeping(len(chunk)))
        except OverflowedError:
            if not valve.is_open:
                raise
            # The engine serves, so it is better tried once than not at all.
            return _resumed(chunks, request.content)
    return b"".join(chunks)


async def _resumed(chunks: list[bytes], rest: StreamReader) -> AsyncIterator[bytes]:
    while chunks:
        yield chunks.pop(0)
    async for chunk in rest.iter_any():
        yield chunk
