"""Accepts connections, each into a task of its own.

uvloop's own server takes one for each turn of the loop, and a turn that serves thousands of
streams is long: new clients would wait for seconds behind the old.
"""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from llmscaler.common.tasks import in_background

log = logging.getLogger(__name__)

BACKLOG = 4096
REST_SECONDS = 0.1

Serve = Callable[[socket.socket], Coroutine[Any, Any, None]]


@asynccontextmanager
async def accepting(
    host: str | None, port: int, serve: Serve, at_once: int = BACKLOG
) -> AsyncIterator[None]:
    """No host is every address. When the block ends, so does every connection."""
    tasks: set[asyncio.Task[None]] = set()

    def start(sock: socket.socket) -> None:
        tasks.add(task := asyncio.create_task(serve(sock)))
        task.add_done_callback(finish)

    def finish(task: asyncio.Task[None]) -> None:
        tasks.remove(task)
        # One connection's failure must not end the others.
        if not task.cancelled() and (error := task.exception()):
            log.error("a connection failed", exc_info=error)

    try:
        with _bind(host, port) as listener:
            async with in_background(_accept(listener, start, at_once)):
                yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _bind(host: str | None, port: int) -> socket.socket:
    both = host is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in (host or "") else socket.AF_INET
    listener = socket.create_server(
        (host or "", port), family=family, backlog=BACKLOG, dualstack_ipv6=both
    )
    listener.setblocking(False)
    # Accepted sockets inherit these.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


async def _accept(
    listener: socket.socket, start: Callable[[socket.socket], None], at_once: int
) -> None:
    loop = asyncio.get_running_loop()
    while True:
        try:
            start((await loop.sock_accept(listener))[0])
            for _ in range(at_once - 1):
                start(listener.accept()[0])
            await asyncio.sleep(0)
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:
            # Out of descriptors, most likely. Clients wait in the backlog meanwhile.
            log.warning("cannot accept a connection: %s", error)
            await asyncio.sleep(REST_SECONDS)
