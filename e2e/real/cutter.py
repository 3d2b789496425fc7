"""Stands between a sidecar and real vLLM, and breaks a stream where its request says."""

from collections import Counter

import aiohttp
from aiohttp import web

# Its value is a name, and after how many events each response under that name breaks off.
CUT_HEADER = "X-Cut"


class Cutter:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        # By the header's value.
        self.cuts: Counter[str] = Counter()
        self._session = session
        self._url = url

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        plan, body = request.headers.get(CUT_HEADER, ""), await request.read()
        headers = {"Content-Type": "application/json"}
        async with self._session.request(
            request.method, self._url + request.path, data=body, headers=headers
        ) as real:
            if real.content_type != "text/event-stream":
                whole = await real.read()
                return web.Response(body=whole, status=real.status, content_type=real.content_type)
            left = [int(each) for each in plan.split()[1:]][self.cuts[plan] :]
            response = web.StreamResponse(headers={"Content-Type": real.content_type})
            await response.prepare(request)
            passed = 0
            while event := await real.content.readuntil(b"\n\n"):
                if left and passed == left[0]:
                    self.cuts[plan] += 1
                    await response.write(event[: len(event) // 2])
                    assert request.transport
                    request.transport.close()
                    break
                await response.write(event)
                passed += 1
            return response
