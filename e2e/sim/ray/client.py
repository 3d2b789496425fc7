"""Ray's token, and connections to its control service (the GCS)."""

import asyncio
import os
from pathlib import Path
from typing import Any

from e2e.sim.link import Link

CONNECT_SECONDS = 20
RETRY_SECONDS = 0.2


class AuthenticationError(RuntimeError):
    pass


def token() -> str | None:
    """The cluster's token, or None if authentication is off. It is on by default."""
    if os.environ.get("RAY_AUTH_MODE", "token").lower() == "disabled":
        return None
    if value := os.environ.get("RAY_AUTH_TOKEN"):
        return value
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")).expanduser()
    if not path.is_file():
        raise AuthenticationError("token authentication is enabled but no token was found")
    return path.read_text().strip()


async def connect(address: str, **introduction: Any) -> Link:
    secret = token()
    link = await _dial(address)
    link.send(token=secret, **introduction)
    if not (await link.receive())["accepted"]:
        raise AuthenticationError("the cluster refused this token")
    return link


async def _dial(address: str) -> Link:
    host, _, port = address.rpartition(":")
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            while True:
                try:
                    return Link(*await asyncio.open_connection(host.strip("[]"), int(port)))
                except OSError:
                    await asyncio.sleep(RETRY_SECONDS)
    except TimeoutError:
        raise ConnectionError(f"Failed to connect to GCS at {address}") from None
