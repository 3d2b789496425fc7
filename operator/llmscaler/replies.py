"""Reads the replies of servers that are not ours, and may say anything."""

import httpx

MAX_REPLY_BYTES = 4 << 20
# A compressed reply could unpack to any size, so none is asked for and none is unpacked.
UNCOMPRESSED = {"Accept-Encoding": "identity"}


class TooLongError(Exception):
    """The reply has more than MAX_REPLY_BYTES."""


class PlainTransport(httpx.AsyncHTTPTransport):
    """For HTTP without TLS. It drops the headers that httpx would act on, and may raise over."""

    def __init__(self, keepalive_seconds: float = 5) -> None:
        limits = httpx.Limits(
            max_connections=None, max_keepalive_connections=20, keepalive_expiry=keepalive_seconds
        )
        # Loading certificates would slow a start.
        super().__init__(verify=False, trust_env=False, limits=limits)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        reply = await super().handle_async_request(request)
        for name in ("Set-Cookie", "Location", "Content-Type"):
            reply.headers.pop(name, None)
        return reply


async def content_of(reply: httpx.Response) -> bytearray:
    """The caller sets a deadline for all of it: httpx's own timeouts start anew with each byte."""
    content = bytearray()
    async for chunk in reply.aiter_raw():
        content += chunk
        if len(content) > MAX_REPLY_BYTES:
            raise TooLongError
    return content
