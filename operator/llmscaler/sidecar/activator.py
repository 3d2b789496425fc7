"""The duty of the pod that stands behind the Service while no engine does."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from urllib.parse import unquote

from llmscaler.api import names
from llmscaler.api.sidecar import Intent, SidecarConfig
from llmscaler.engines import ENGINES
from llmscaler.sidecar.front import Front
from llmscaler.sidecar.metrics import Readings
from llmscaler.sidecar.presence import OperatorPresence
from llmscaler.sidecar.proxy import Proxy, Role
from llmscaler.sidecar.proxy.messages import HttpError
from llmscaler.sidecar.surroundings import Surroundings
from llmscaler.sidecar.valve import Valve


class Activator(Front):
    def __init__(
        self,
        config: SidecarConfig,
        served_model: str,
        pod: Surroundings,
        operator: OperatorPresence,
    ) -> None:
        super().__init__(config.drain, operator, serving=lambda: True)
        self._engine = ENGINES[config.engine]
        self._extra_paths = config.extra_paths or ()
        self._served_model = served_model
        self._pod = pod
        self._valve = Valve([], config.health.startup_timeout_seconds)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        role = Role(
            stand_in=self._stand_in, upstreams_come_and_go=True, extra_paths=self._extra_paths
        )
        proxy = Proxy(self._engine, self.traffic, self._valve, role)
        async with proxy.listening(self._pod.listen_on, names.PROXY_PORT):
            yield

    def obey(self, intent: Intent) -> None:
        super().obey(intent)
        # We only bridge a gap: every client should find an engine with its next request.
        self.traffic.moving_clients = True
        ips = intent.upstreams or []
        self._valve.route_to([f"http://{names.host_port(ip, names.PROXY_PORT)}" for ip in ips])

    def metrics(self) -> Readings:
        # A request that has been passed on is counted by the sidecar that has it now.
        held = self.traffic.load.queued
        return Readings(in_flight=held, queued=held)

    def _stand_in(self, path: str) -> bytes:
        """A sleeping model is a healthy one, and looking at it does not wake it."""
        name = self._served_model
        model = {"id": name, "object": "model", "created": 0, "owned_by": "llmscaler"}
        replies = {
            "/v1/models": {"object": "list", "data": [model]},
            f"/v1/models/{name}": model,
            "/api/tags": {"models": [{"name": name, "model": name}]},
        }
        if reply := replies.get(unquote(path)):
            return json.dumps(reply).encode()
        if path.startswith("/v1/models/"):
            raise HttpError(HTTPStatus.NOT_FOUND, "there is no such model")
        return b""
