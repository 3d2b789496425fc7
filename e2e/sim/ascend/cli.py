"""`ascend-proxy`, with the real one's flags and defaults."""

import argparse
import logging
from asyncio import create_task
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from e2e.sim.ascend.app import Proxy
from e2e.sim.ascend.pools import Pools

# httpx's, which the real one uses.
KEEP_ALIVE_SECONDS = 5


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", default="localhost")
    parser.add_argument("--port", type=int, default=8000)
    for role, port in (("prefiller", 8001), ("decoder", 8002)):
        parser.add_argument(f"--{role}-hosts", nargs="+", default=["localhost"])
        parser.add_argument(f"--{role}-ports", nargs="+", type=int, default=[port])
    parser.add_argument("--max-waiting-retries", type=int, default=3)
    parser.add_argument("--waiting-retry-interval", type=float, default=10)
    return parser.parse_args()


async def application(flags: argparse.Namespace) -> web.Application:
    pools = Pools(
        _members(flags.prefiller_hosts, flags.prefiller_ports),
        _members(flags.decoder_hosts, flags.decoder_ports),
        flags.max_waiting_retries,
    )
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(total=None),
    )
    proxy = Proxy(pools, session)

    async def background(app: web.Application) -> AsyncIterator[None]:
        async with session:
            ticking = create_task(proxy.keep_ticking(flags.waiting_retry_interval))
            yield
            ticking.cancel()

    app = proxy.application()
    app.cleanup_ctx.append(background)
    return app


def _members(hosts: list[str], ports: list[int]) -> list[str]:
    return [f"{host}:{port}" for host, port in zip(hosts, ports, strict=True)]


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(asctime)s %(message)s")
    flags = parse()
    app = application(flags)
    web.run_app(app, host=flags.host, port=flags.port, access_log=None, handler_cancellation=True)
