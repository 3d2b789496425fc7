"""A Service balances connections, not requests, so new pods get work only as clients reconnect."""

import asyncio
import random
import time
from typing import Any

from aiohttp import web

# Spread out, so that clients which connected together do not all move together.
MAX_AGE_SECONDS = (5.0, 10.0)


class AgeingServer(web.Server):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._old_at: dict[web.RequestHandler, float] = {}

    def is_old(self, connection: web.RequestHandler) -> bool:
        return time.monotonic() >= self._old_at.get(connection, 0)

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._old_at[handler] = time.monotonic() + random.uniform(*MAX_AGE_SECONDS)

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self._old_at.pop(handler, None)
