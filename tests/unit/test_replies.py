import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from llmscaler.replies import PlainTransport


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
