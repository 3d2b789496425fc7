"""Reads the reply of a server that is not ours, in bounded memory."""

import httpx

MAX_REPLY_BYTES = 4 << 20
# A compressed reply could unpack to any size, so none is asked for and none is unpacked.
UNCOMPRESSED = {"Accept-Encoding": "identity"}


class TooLongError(Exception):
    """The reply has more than MAX_REPLY_BYTES."""


async def content_of(reply: httpx.Response) -> bytearray:
    """The caller sets a deadline for all of it: httpx's own timeouts start anew with each byte."""
    content = bytearray()
    async for chunk in reply.aiter_raw():
        content += chunk
        if len(content) > MAX_REPLY_BYTES:
            raise TooLongError
    return content
