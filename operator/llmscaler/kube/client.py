"""Requests to the API server. The client library's models cost five times as much as dicts."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

import aiohttp
from kubernetes.aio import client, config

from llmscaler.api.base import Json
from llmscaler.kube.kinds import Kind

TIMEOUT_SECONDS = 10
PAGE_SIZE = 500

MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"


class KubeError(Exception):
    """A request failed. With no `status` it got no answer, and may have been carried out."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def stale(self) -> bool:
        """The object has changed or gone since we saw it."""
        return self.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


class Kube:
    def __init__(self, api: client.ApiClient) -> None:
        self._api = api

    @classmethod
    @asynccontextmanager
    async def connect(cls) -> AsyncIterator["Kube"]:
        settings = client.Configuration()
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(settings)
        else:
            await config.load_kube_config(
                os.environ.get("KUBECONFIG"), client_configuration=settings
            )
        async with client.ApiClient(settings) as api:
            yield cls(api)

    async def get(self, kind: Kind, namespace: str | None, name: str) -> Json:
        return await self._request("GET", kind.path(namespace, name))

    async def list(
        self, kind: Kind, namespace: str | None = None, selector: str | None = None
    ) -> tuple[list[Json], int]:
        """Every object, and the resource version at which that was so."""
        labels = ",".join(filter(None, (kind.selector, selector)))
        query: Json = {"limit": PAGE_SIZE, "labelSelector": labels}
        items = []
        while True:
            page = await self._request("GET", kind.path(namespace), query=query)
            items += page["items"]
            if not (token := page["metadata"].get("continue")):
                return items, int(page["metadata"]["resourceVersion"])
            query["continue"] = token

    async def create(self, kind: Kind, body: Json) -> Json:
        path = kind.path(body["metadata"]["namespace"])
        # Or a misspelt field in a podTemplate would be dropped without a word.
        return await self._request("POST", path, body, query={"fieldValidation": "Strict"})

    async def replace(self, kind: Kind, body: Json, subresource: str = "") -> Json:
        return await self._request("PUT", _path_of(kind, body, subresource), body)

    async def patch(
        self, kind: Kind, seen: Json, patch: Json, subresource: str = "", style: str = MERGE
    ) -> Json:
        """Fails as stale unless the object is still as it was seen."""
        lock = {"resourceVersion": seen["metadata"]["resourceVersion"]}
        body = {**patch, "metadata": {**patch.get("metadata", {}), **lock}}
        return await self._request("PATCH", _path_of(kind, seen, subresource), body, style)

    async def delete(self, kind: Kind, seen: Json) -> Json:
        """Fails as stale unless the object is still as it was seen."""
        lock = {field: seen["metadata"][field] for field in ("uid", "resourceVersion")}
        return await self._request("DELETE", _path_of(kind, seen), {"preconditions": lock})

    async def _request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        content_type: str = "application/json",
        query: Json | None = None,
    ) -> Json:
        _, url, headers, _, _ = await self._api.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        try:
            reply = await self._api.call_api(
                method, url, headers, body, _request_timeout=TIMEOUT_SECONDS
            )
            content = await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise KubeError(f"{method} {path} got no answer: {error!r}") from error
        try:
            answer: Json = json.loads(content)
        except ValueError:
            raise KubeError(f"{method} {path} answered {reply.status}", reply.status) from None
        if reply.status >= HTTPStatus.BAD_REQUEST:
            raise KubeError(answer.get("message", reply.reason), reply.status)
        return answer


def _path_of(kind: Kind, body: Json, subresource: str = "") -> str:
    path = kind.path(body["metadata"].get("namespace"), body["metadata"]["name"])
    return f"{path}/{subresource}" if subresource else path
