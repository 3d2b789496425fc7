"""What an engine's proxy and a balancer share: the port, and the paths that pass."""

import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from enum import Enum, auto
from http import HTTPStatus

from llmscaler.api import extra_paths
from llmscaler.engines.base import Engine
from llmscaler.sidecar.http.downstream import Downstream
from llmscaler.sidecar.http.limits import Budget, Limits, within_descriptors
from llmscaler.sidecar.http.listener import accepting
from llmscaler.sidecar.http.messages import HttpError, Request
from llmscaler.sidecar.proxy.relay import Relay
from llmscaler.sidecar.proxy.tracker import RequestTracker
from llmscaler.sidecar.proxy.upstream import Pool


class PathKind(Enum):
    # What cloud load balancers check unless they are told otherwise.
    ROOT = auto()
    PASSIVE = auto()
    INFERENCE = auto()
    EXTRA = auto()


def wrong_key() -> HttpError:
    return HttpError(HTTPStatus.UNAUTHORIZED, "the API key is missing or wrong")


class BaseProxy(ABC):
    def __init__(
        self, engine: Engine, tracker: RequestTracker, extra: Sequence[str], limits: Limits
    ) -> None:
        self._engine = engine
        self._tracker = tracker
        self._extra_paths = extra
        self._budget = Budget(within_descriptors(limits))
        self._pool = Pool()
        self._relay = Relay(tracker)

    @asynccontextmanager
    async def listening(self, host: str | None, port: int) -> AsyncIterator[None]:
        try:
            async with accepting(host, port, self._serve, self._budget.limits.accepted_at_once):
                yield
        finally:
            self._pool.close()

    async def _serve(self, sock: socket.socket) -> None:
        client = await Downstream.over(sock, self._budget)
        with self._tracker.connected(client.transport):
            await client.serve(self._handle)

    @abstractmethod
    async def _handle(self, client: Downstream, request: Request) -> None: ...

    def _kind_of(self, request: Request) -> PathKind:
        # Matched as it was sent, so no spelling can mean one path here and another upstream.
        engine, path = self._engine, request.path
        if request.is_socket:
            if engine.socket_paths.fullmatch(path):
                return PathKind.INFERENCE
        elif path == "/" and request.method in (b"GET", b"HEAD"):
            return PathKind.ROOT
        elif engine.passive_paths.fullmatch(path):
            return PathKind.PASSIVE
        elif engine.inference_paths.fullmatch(path):
            return PathKind.INFERENCE
        if extra_paths.is_among(path, self._extra_paths):
            return PathKind.EXTRA
        message = "llmscaler does not pass this path to the engine: see engine.extraPaths"
        raise HttpError(HTTPStatus.NOT_FOUND, message)
