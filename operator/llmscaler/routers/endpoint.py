"""Requests to one router process. It is a user's pod, so nothing that it says is trusted."""

import asyncio
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from llmscaler.api.base import Json
from llmscaler.common.http_client import TooLongError

# For the whole exchange: httpx's own timeouts start anew with each byte.
DEADLINE_SECONDS = 5

Response = TypeVar("Response", bound=BaseModel)


class RouterError(Exception):
    """The router did not do what was asked. This reaches the status, so it quotes no response."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Endpoint:
    client: httpx.AsyncClient
    address: str

    async def call(
        self, method: str, path: str, shape: type[Response], body: Json | None = None
    ) -> Response:
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                return shape.model_validate_json(await self._fetch(method, path, body))
        except TooLongError:
            raise RouterError(f"answered {method} {path} at too great a length") from None
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
            raise RouterError(f"did not answer: {type(error).__name__}") from error
        except ValidationError:
            raise RouterError(f"answered {method} {path} unlike a router of this type") from None

    async def _fetch(self, method: str, path: str, body: Json | None) -> bytes:
        response = await self.client.request(method, f"http://{self.address}{path}", json=body)
        status = response.status_code
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise RouterError(f"demands a key ({status}), and llmscaler can send none", status)
        if not response.is_success:
            raise RouterError(f"answered {method} {path} with {status}", status)
        return response.content
