"""Guards against the responses of servers that are not ours, and may say anything."""

from collections.abc import AsyncIterator

import httpx

MAX_RESPONSE_BYTES = 4 << 20


class TooLongError(httpx.TransportError):
    """A response has more bytes than we read."""


class PlainTransport(httpx.AsyncHTTPTransport):
    """HTTP without TLS, in bounded memory. Bounding the time is left to the caller."""

    def __init__(self, max_bytes: int = MAX_RESPONSE_BYTES, keepalive_seconds: float = 5) -> None:
        limits = httpx.Limits(
            max_connections=None, max_keepalive_connections=20, keepalive_expiry=keepalive_seconds
        )
        # Loading certificates would slow a start.
        super().__init__(verify=False, trust_env=False, limits=limits)
        self._max_bytes = max_bytes

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        # A compressed response could unpack to any size.
        request.headers["Accept-Encoding"] = "identity"
        response = await super().handle_async_request(request)
        # httpx would act on these, and raises errors of every sort over odd ones.
        for name in ("Content-Encoding", "Content-Type", "Location", "Set-Cookie"):
            response.headers.pop(name, None)
        assert isinstance(response.stream, httpx.AsyncByteStream)
        response.stream = _Capped(response.stream, self._max_bytes)
        return response


class _Capped(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream, max_bytes: int) -> None:
        self._stream = stream
        self._room = max_bytes

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            self._room -= len(chunk)
            if self._room < 0:
                raise TooLongError("the reply is too long")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
