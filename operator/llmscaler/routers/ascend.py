"""vllm-ascend's load-balance proxy for prefill and decode instances.

While it has any request open, a removal only marks the address as the last choice, listed or not.
Adding an address that is marked but not listed ends its background thread, and with that every
later change. So nothing is removed that was not just seen on the list.
"""

from pydantic import BaseModel

from llmscaler.api.router import RouterRole
from llmscaler.routers.endpoint import Endpoint, RouterError


class _Lists(BaseModel):
    """A refusal is a 200 without these."""

    current_prefill_instances: set[str]
    current_decode_instances: set[str]


class Ascend:
    removal_is_final = True
    # By default it probes a newcomer three times, 10 s apart, and then drops it without a word.
    add_seconds = 45.0

    async def members(self, router: Endpoint, role: RouterRole) -> set[str]:
        # It has no route for listing, but answers any change with its lists.
        return await _change(router, "add", role, [])

    async def add(self, router: Endpoint, role: RouterRole, member: str) -> None:
        if member.startswith("["):
            raise RouterError("cannot take a member with an IPv6 address")
        await _change(router, "add", role, [member])

    async def remove(self, router: Endpoint, role: RouterRole, member: str) -> bool:
        return member not in await _change(router, "remove", role, [member])


async def _change(router: Endpoint, verb: str, role: RouterRole, members: list[str]) -> set[str]:
    body = {"type": role, "instances": members}
    lists = await router.call("POST", f"/instances/{verb}", _Lists, body)
    return lists.current_prefill_instances if role == "prefill" else lists.current_decode_instances
