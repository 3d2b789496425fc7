import gzip
from contextlib import suppress

import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from llmscaler.common.http_client import PlainTransport, TooLongError


@pytest.mark.parametrize(
    "header",
    [
        {"Set-Cookie": "city=Zürich"},
        {"Location": "http://xn--a/"},
        {"Content-Type": "text/plain; charset=utf-16"},
    ],
)
async def test_no_header_raises_now_or_in_the_next_request(header):
    async def handle(_):
        return web.Response(status=302, body=b"body", headers=header)

    async def read_twice(**options):
        async with httpx.AsyncClient(trust_env=False, **options) as client:
            return [(await client.get(str(server.make_url("/")))).text for _ in range(2)]

    async with RawTestServer(handle) as server:
        assert await read_twice(transport=PlainTransport()) == ["body", "body"]
        with pytest.raises(UnicodeError):
            await read_twice()


async def test_a_reply_is_neither_unpacked_nor_read_without_end():
    packed = gzip.compress(bytes(10_000))

    async def handle(request):
        if request.path == "/packed":
            return web.Response(body=packed, headers={"Content-Encoding": "gzip"})
        await (response := web.StreamResponse()).prepare(request)
        with suppress(ConnectionError):
            for _ in range(1000):
                await response.write(bytes(1000))
        return response

    async with (
        RawTestServer(handle) as server,
        httpx.AsyncClient(transport=PlainTransport(max_bytes=5000)) as client,
    ):
        assert (await client.get(str(server.make_url("/packed")))).content == packed
        with pytest.raises(TooLongError):
            await client.get(str(server.make_url("/long")))
