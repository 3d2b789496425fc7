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

    @property
    def member(self) -> str:
        # With --dp-aware it is listed once for each rank, as URL@rank.
        return self.url.removeprefix("http://").partition("@")[0]


class _Workers(BaseModel):
    workers: list[_Worker]


class _Accepted(BaseModel):
    status: Literal["accepted"]


class Sglang:
    removal_is_final = False
    add_seconds = 30.0

    async def members(self, router: Endpoint, role: RouterRole) -> set[str]:
        return {worker.member for worker in await _workers(router, role)}

    async def add(self, router: Endpoint, role: RouterRole, member: str) -> None:
        body = {"url": f"http://{member}", "worker_type": role}
        await router.call("POST", "/workers", _Accepted, body)

    async def remove(self, router: Endpoint, role: RouterRole, member: str) -> bool:
        ids = [worker.id for worker in await _workers(router, role) if worker.member == member]
        for each in ids:
            try:
                await router.call("DELETE", f"/workers/{each}", _Accepted)
            except RouterError as error:
                # An earlier removal has just left the queue.
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
        return not ids


async def _workers(router: Endpoint, role: RouterRole) -> list[_Worker]:
    listing = await router.call("GET", "/workers", _Workers)
    return [worker for worker in listing.workers if worker.worker_type == role]
