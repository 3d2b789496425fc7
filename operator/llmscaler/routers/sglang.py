"""The SGLang router, also called the SGLang Model Gateway. It queues every change."""

from http import HTTPStatus
from typing import Literal
from uuid import UUID

from pydantic import BaseModel

from llmscaler.api.router import RouterRole
from llmscaler.routers.endpoint import Endpoint, RouterError


class _Worker(BaseModel):
    id: UUID
    url: str
    worker_type: str


class _Workers(BaseModel):
    workers: list[_Worker]


class _Accepted(BaseModel):
    status: Literal["accepted"]


class Sglang:
    removal_is_final = False
    add_seconds = 30.0

    async def members(self, router: Endpoint, role: RouterRole) -> set[str]:
        return set(await _ids_by_member(router, role))

    async def add(self, router: Endpoint, role: RouterRole, member: str) -> None:
        body = {"url": f"http://{member}", "worker_type": role}
        await router.call("POST", "/workers", _Accepted, body)

    async def remove(self, router: Endpoint, role: RouterRole, member: str) -> bool:
        if (worker_id := (await _ids_by_member(router, role)).get(member)) is None:
            return True
        try:
            await router.call("DELETE", f"/workers/{worker_id}", _Accepted)
        except RouterError as error:
            # An earlier removal has just left the queue.
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        return False


async def _ids_by_member(router: Endpoint, role: RouterRole) -> dict[str, UUID]:
    workers = (await router.call("GET", "/workers", _Workers)).workers
    return {w.url.removeprefix("http://"): w.id for w in workers if w.worker_type == role}
