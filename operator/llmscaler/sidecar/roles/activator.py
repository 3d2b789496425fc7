"""The pod that stands behind the Service while no engine does."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from urllib.parse import unquote

from llmscaler.api import names
from llmscaler.api.sidecar import Intent, SidecarConfig
from llmscaler.engines import ENGINES
from llmscaler.sidecar.http.messages import HttpError
from llmscaler.sidecar.metrics import Readings
from llmscaler.sidecar.pod import OperatorConnection, PodEnv
from llmscaler.sidecar.proxy.proxy import Proxy, ProxyOptions
from llmscaler.sidecar.proxy.queue import RequestQueue
from llmscaler.sidecar.roles.serving import ServingRole


class ActivatorRole(ServingRole):
    def __init__(self, config: SidecarConfig, pod: PodEnv, operator: OperatorConnection) -> None:
        super().__init__(config.drain, operator)
        assert config.served_model
        self._engine = ENGINES[config.engine]
        self._extra_paths = config.extra_paths or ()
        self._served_model = config.served_model
        self._pod = pod
        self._queue = RequestQueue([], config.health.startup_timeout_seconds)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        options = ProxyOptions(
            stand_in=self._stand_in, upstreams_come_and_go=True, extra_paths=self._extra_paths
        )
        proxy = Proxy(self._engine, self.tracker, self._queue, options)
        async with proxy.listening(self._pod.listen_on, names.PROXY_PORT):
            yield

    def apply(self, intent: Intent) -> None:
        super().apply(intent)
        # We only bridge a gap: every client should find an engine with its next request.
        self.tracker.moving_clients = True
        ips = intent.upstreams or []
        self._queue.route_to([f"http://{names.host_port(ip, names.PROXY_PORT)}" for ip in ips])

    def metrics(self) -> Readings:
        # A request that has been passed on is counted by the sidecar that has it now.
        held = self.tracker.load.queued
        return Readings(in_flight=held, queued=held)

    def _stand_in(self, path: str) -> bytes:
        """A sleeping model is a healthy one, and looking at it does not wake it."""
        name = self._served_model
        model = {"id": name, "object": "model", "created": 0, "owned_by": "llmscaler"}
        responses = {
            "/v1/models": {"object": "list", "data": [model]},
            f"/v1/models/{name}": model,
            "/api/tags": {"models": [{"name": name, "model": name}]},
        }
        if response := responses.get(unquote(path)):
            return json.dumps(response).encode()
        if path.startswith("/v1/models/"):
            raise HttpError(HTTPStatus.NOT_FOUND, "there is no such model")
        return b""
