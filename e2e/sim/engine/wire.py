"""JSON bodies and errors, as vLLM reads and writes them."""

import json
from http import HTTPStatus
from typing import Any

from aiohttp import web


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, kind: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = kind or HTTPStatus(status).phrase
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


def engine_dead() -> ApiError:
    message = "EngineCore encountered an issue. See stack trace (above) for the root cause."
    return ApiError(500, message, "InternalServerError")


def compact(body: object) -> str:
    return json.dumps(body, separators=(",", ":"))


def json_reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=compact(body).encode(), status=status, content_type="application/json")


async def read_json(request: web.Request) -> Any:
    if request.content_type != "application/json":
        fault = "Unsupported Media Type: Only 'application/json' is allowed"
        raise ApiError(400, f"1 validation error:\n  {fault}")
    try:
        return await request.json()
    except ValueError:
        raise ApiError(400, "Invalid JSON format") from None
