"""What llmscaler needs to know about a router that keeps its own list of members."""

from typing import Protocol

import httpx

from llmscaler.api.router import RouterRole


class RouterError(Exception):
    """The router did not do what was asked, or its answer cannot be read."""


class RouterApi(Protocol):
    """One router process, at the client's base URL. A member is a "host:port"."""

    # A member that has been removed stays listed for a time, unused, and adding it does nothing.
    removal_is_final: bool
    # How long an accepted member may take to be listed. Until then it is not added again.
    add_seconds: float

    async def members(self, client: httpx.AsyncClient, role: RouterRole) -> set[str]:
        """Everyone that is listed in this role, ours or not."""

    async def add(self, client: httpx.AsyncClient, role: RouterRole, member: str) -> None:
        """Called only for a member that is not listed."""

    async def remove(self, client: httpx.AsyncClient, role: RouterRole, member: str) -> None:
        """Called only for a member that is listed. It must not cut the member's open requests."""
