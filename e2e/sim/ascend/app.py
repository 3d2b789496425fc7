"""The proxy's routes, and its background loop."""

import asyncio
import logging
import os
from contextlib import ExitStack

import aiohttp
from aiohttp import web

from e2e.sim.ascend.pools import Pools

log = logging.getLogger("proxy")

PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)


class Proxy:
    """The real one tries a member three times within 3 ms. This one does not, to hide no loss."""

    def __init__(self, pools: Pools, session: aiohttp.ClientSession) -> None:
        self._pools = pools
        self._session = session
        self._key = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY')}"}

    def application(self) -> web.Application:
        app = web.Application()
        app.add_routes(
            [
                web.get("/healthcheck", self._healthcheck),
                web.post("/instances/{verb:add|remove}", self._change),
                web.post("/v1/completions", self._complete),
                web.post("/v1/chat/completions", self._complete),
            ]
        )
        return app

    async def keep_ticking(self, seconds: float) -> None:
        try:
            while True:
                await self._pools.tick(self._answers)
                await asyncio.sleep(seconds)
        except KeyError:
            log.exception("the background loop has ended, and requests go on")

    async def _answers(self, member: str) -> bool:
        url = f"http://{member}/v1/models"
        try:
            async with self._session.get(url, headers=self._key, timeout=PROBE_TIMEOUT) as reply:
                return reply.ok
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def _healthcheck(self, request: web.Request) -> web.Response:
        pools = self._pools.by_role
        counts = {f"{role}_instances": len(pool.members) for role, pool in pools.items()}
        return web.json_response({"status": "ok", **counts, "request_num": self._pools.requests})

    async def _change(self, request: web.Request) -> web.Response:
        body, verb = await request.json(), request.match_info["verb"]
        named = body.get("instances", [])
        members = [named] if isinstance(named, str) else named
        if not all(member.partition(":")[2].isdigit() for member in members):
            raise web.HTTPInternalServerError
        pools = self._pools.by_role
        if (pool := pools.get(body.get("type"))) is None:
            return web.json_response({"error": "the type must be prefill or decode"})
        message = f"{verb} {members}"
        if verb == "add" and (waiting := self._pools.add(pool, members)):
            message = f"{waiting} are waiting to be added."
        if verb == "remove" and self._pools.remove(pool, members):
            message = f"{members} are isolated and waiting to be removed."
        lists = {f"current_{role}_instances": each.members for role, each in pools.items()}
        return web.json_response({"message": message, **lists})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        self._pools.requests += 1
        try:
            return await self._prefill_and_decode(request)
        finally:
            self._pools.requests -= 1

    async def _prefill_and_decode(self, request: web.Request) -> web.StreamResponse:
        body, pools = await request.json(), self._pools.by_role
        with ExitStack() as holding_blocks:
            prefill = holding_blocks.enter_context(pools["prefill"].pick())
            async with self._session.post(
                f"http://{prefill}{request.path}", json=_one_token(body), headers=self._key
            ) as reply:
                if not reply.ok:
                    return web.Response(status=reply.status, body=await reply.read())
                if transfer := (await reply.json()).get("kv_transfer_params"):
                    body["kv_transfer_params"] = transfer
            with pools["decode"].pick() as decode:
                # The 200 goes out first, so a decode that fails is only a short reply.
                kind = "text/event-stream" if body.get("stream") else "application/json"
                response = web.StreamResponse(headers={"Content-Type": kind})
                await response.prepare(request)
                try:
                    async with self._session.post(
                        f"http://{decode}{request.path}", json=body, headers=self._key
                    ) as reply:
                        reply.raise_for_status()
                        async for chunk in reply.content.iter_any():
                            holding_blocks.close()
                            await response.write(chunk)
                except aiohttp.ClientError as error:
                    log.error("decoding on %s failed: %r", decode, error)
                return response


def _one_token(body: dict[str, object]) -> dict[str, object]:
    left_out = ("stream_options", "max_completion_tokens")
    kept = {name: value for name, value in body.items() if name not in left_out}
    transfer = {"do_remote_decode": True, "do_remote_prefill": False}
    return kept | {"stream": False, "max_tokens": 1, "kv_transfer_params": transfer}
