"""An HTTP server that lasts as long as a block."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web


@asynccontextmanager
async def listening(
    app: web.Application, port: int, host: str | None = None, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """A handler is cancelled when its client leaves, or when the block ends."""
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, ssl_context=tls).start()
        yield
    finally:
        await runner.cleanup()
