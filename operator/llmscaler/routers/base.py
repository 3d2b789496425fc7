"""What llmscaler needs to know about a router that keeps its own list of members."""

from typing import Protocol

from llmscaler.api.router import RouterRole
from llmscaler.routers.endpoint import Endpoint


class RouterApi(Protocol):
    """A member is a "host:port". Every call may raise a RouterError."""

    # A member that has been removed stays listed for a time, unused, and adding it does nothing.
    removal_is_final: bool
    # How long an accepted member may take to be listed. Until then it is not added again.
    add_seconds: float

    async def members(self, router: Endpoint, role: RouterRole) -> set[str]:
        """Everyone that is listed in this role, ours or not."""

    async def add(self, router: Endpoint, role: RouterRole, member: str) -> None:
        """Called only for a member that is not listed."""

    async def remove(self, router: Endpoint, role: RouterRole, member: str) -> bool:
        """Called only for a member that is listed. Returns whether it is off the list already.

        It must not cut the member's open requests.
        """
