"""Requests to the API server. The client library's models cost five times as much as dicts."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

import aiohttp
from kubernetes.aio import client
from pydantic_core import from_json

from llmscaler.api.base import Json
from llmscaler.kube.kinds import Kind
from llmscaler.kube.kubeconfig import Access
from llmscaler.kube.login import LoginError, log_in

TIMEOUT_SECONDS = 10
LIST_TIMEOUT_SECONDS = 60
# A page of pods takes a tenth of a MiB for each while it is parsed, and holds up the loop.
PAGE_SIZE = 100

MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
# Or a field that a user has misspelt would be dropped without a word.
_STRICT = {"fieldValidation": "Strict"}
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


class KubeError(Exception):
    """A request failed. With no `status` it got no answer, and may have been carried out."""

    def __init__(self, message: str, status: int | None = None, retry_after: int = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def stale(self) -> bool:
        """The object has changed or gone since we saw it."""
        return self.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)

    @property
    def is_refusal(self) -> bool:
        """The same request would fail again."""
        # A webhook that is down is reported as the API server's own fault.
        return self.status in _REFUSALS or "failed calling webhook" in str(self)


class Kube:
    def __init__(self, api: client.ApiClient, access: Access, namespace: str) -> None:
        self._api = api
        self._access = access
        # Where a command acts, unless it is asked to act everywhere.
        self.namespace = namespace

    @classmethod
    @asynccontextmanager
    async def connect(cls, access: Access | None = None) -> AsyncIterator["Kube"]:
        access, settings = access or Access(), client.Configuration()
        # From Python 3.13 on, it would refuse the CA of an older EKS cluster, as kubectl does not.
        settings.disable_strict_ssl_verification = True
        namespace = await _log_in(access, settings)
        async with client.ApiClient(settings) as api:
            yield cls(api, access, access.namespace or namespace)

    async def credentials(self) -> Json:
        """Fresh ones, for a client of another library to reach the same cluster."""
        settings = self._api.configuration
        await _log_in(self._access, settings)
        scheme, _, token = settings.api_key.get("BearerToken", "").partition(" ")
        return {
            "server": settings.host,
            "proxy_url": settings.proxy,
            "ca_path": settings.ssl_ca_cert,
            "insecure": not settings.verify_ssl,
            "certificate_path": settings.cert_file,
            "private_key_path": settings.key_file,
            "scheme": scheme or None,
            "token": token.strip() or None,
        }

    @property
    def tls_server_name(self) -> str | None:
        name: str | None = self._api.configuration.tls_server_name
        return name

    async def lines(self, path: str, query: Json | None = None) -> AsyncIterator[bytes]:
        """Of a log or a page of metrics, for as long as they come."""
        _, url, headers, _, _ = await self._api.param_serialize(
            "GET", path, query_params=list((query or {}).items()), auth_settings=["BearerToken"]
        )
        timeout = aiohttp.ClientTimeout(connect=TIMEOUT_SECONDS)
        try:
            answer = await self._api.call_api("GET", url, headers, _request_timeout=timeout)
            async with answer.response as response:
                if not response.ok:
                    is_ours = response.content_type == "application/json"
                    message = (await response.json()).get("message") if is_ours else None
                    raise KubeError(message or f"{path}: {response.reason}", response.status)
                rest = b""
                async for piece in response.content.iter_any():
                    *whole, rest = (rest + piece).split(b"\n")
                    for line in whole:
                        yield line
                if rest:
                    yield rest
        except (aiohttp.ClientError, TimeoutError) as error:
            raise KubeError(f"GET {path} got no answer: {error}") from error

    async def read(self, path: str) -> Json:
        """For what is not an object: the version, or a pod's page through the proxy."""
        return await self._request("GET", path)

    async def get(self, kind: Kind, namespace: str | None, name: str) -> Json:
        return await self._request("GET", kind.path(namespace, name))

    async def list(
        self,
        kind: Kind,
        namespace: str | None = None,
        selector: str | None = None,
        compact: Callable[[Json], Json] = lambda body: body,
        *,
        fields: str = "",
        from_cache: bool = False,
    ) -> tuple[list[Json], int]:
        """Every object, and the resource version at which that was so.

        The API server's cache spares etcd a scan, but may lag, and gives all in one page.
        """
        labels = ",".join(filter(None, (kind.selector, selector)))
        query: Json = {"limit": PAGE_SIZE, "labelSelector": labels, "fieldSelector": fields}
        query |= {"resourceVersion": "0"} if from_cache else {}
        items: list[Json] = []
        while True:
            page = await self._request("GET", kind.path(namespace), query=query)
            items += map(compact, page.pop("items"))
            if not (token := page["metadata"].get("continue")):
                return items, int(page["metadata"]["resourceVersion"])
            query.pop("resourceVersion", None)
            query["continue"] = token

    async def create(self, kind: Kind, body: Json) -> Json:
        path = kind.path(body["metadata"].get("namespace"))
        return await self._request("POST", path, body, query=_STRICT)

    async def replace(self, kind: Kind, body: Json, subresource: str = "") -> Json:
        # A status must get past an older CRD too, to say that it is old.
        query = None if subresource else _STRICT
        body = body | {"metadata": body["metadata"] | {"managedFields": None}}
        return await self._request("PUT", _path_of(kind, body, subresource), body, query=query)

    async def patch(
        self,
        kind: Kind,
        seen: Json,
        patch: Json,
        subresource: str = "",
        style: str = MERGE,
        *,
        lock: bool = True,
    ) -> Json:
        """With `lock`, fails as stale unless the object is still as it was seen."""
        if lock:
            version = {"resourceVersion": seen["metadata"]["resourceVersion"]}
            patch = {**patch, "metadata": {**patch.get("metadata", {}), **version}}
        return await self._request("PATCH", _path_of(kind, seen, subresource), patch, style)

    async def delete(self, kind: Kind, seen: Json, grace_seconds: int | None = None) -> Json:
        """Fails as stale unless the object is still as it was seen."""
        lock = {field: seen["metadata"][field] for field in ("uid", "resourceVersion")}
        options = {"preconditions": lock, "gracePeriodSeconds": grace_seconds}
        return await self._request("DELETE", _path_of(kind, seen), options)

    async def _request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        content_type: str = "application/json",
        query: Json | None = None,
    ) -> Json:
        try:
            return await self._send(method, path, body, content_type, query)
        except KubeError as error:
            if error.status != HTTPStatus.UNAUTHORIZED:
                raise
        # The library never renews a token that a kubeconfig's plugin gave it.
        await _log_in(self._access, self._api.configuration)
        return await self._send(method, path, body, content_type, query)

    async def _send(
        self, method: str, path: str, body: Json | None, content_type: str, query: Json | None
    ) -> Json:
        _, url, headers, _, _ = await self._api.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        seconds = LIST_TIMEOUT_SECONDS if "limit" in (query or {}) else TIMEOUT_SECONDS
        try:
            response = await self._api.call_api(
                method, url, headers, body, _request_timeout=seconds
            )
            content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or f"none within {seconds} s"
            raise KubeError(f"{method} {path} got no answer: {cause}") from error
        asked = response.response.headers.get("Retry-After", "")
        failure = partial(KubeError, status=response.status, retry_after=_whole(asked))
        try:
            answer: Json = _parsed(content)
        except (ValueError, RecursionError):
            raise failure(f"{method} {path} answered {response.status}") from None
        if response.status >= HTTPStatus.BAD_REQUEST:
            raise failure(answer.get("message", response.reason))
        return answer


async def or_none(request: Awaitable[Json]) -> Json | None:
    """None if the object does not exist."""
    try:
        return await request
    except KubeError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise


def _whole(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def _parsed(content: bytes) -> Any:
    try:
        return from_json(content)
    except ValueError:
        # The fast parser gives up at 200 levels, and one such object would spoil a whole list.
        return json.loads(content)


async def _log_in(access: Access, settings: client.Configuration) -> str:
    try:
        return await log_in(access, settings)
    except LoginError as error:
        raise KubeError(str(error)) from error


def _path_of(kind: Kind, body: Json, subresource: str = "") -> str:
    path = kind.path(body["metadata"].get("namespace"), body["metadata"]["name"])
    return f"{path}/{subresource}" if subresource else path
