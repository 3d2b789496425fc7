"""A pod that queues requests for the engines. An activator is one that does so only at zero."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from urllib.parse import unquote

import httpx
from pydantic import ValidationError

from llmscaler.api import names
from llmscaler.api.progress import Progress
from llmscaler.api.sidecar import Balancing, Intent, Keyring, SidecarConfig, SidecarState
from llmscaler.api.spec import Balancer
from llmscaler.common.http_client import PlainTransport
from llmscaler.common.models import merged
from llmscaler.common.tasks import in_background
from llmscaler.engines import ENGINES
from llmscaler.sidecar.api_keys import ApiKeys
from llmscaler.sidecar.balancer.keys import KeyCheck
from llmscaler.sidecar.balancer.members import Members
from llmscaler.sidecar.balancer.metrics import BalancerMetrics
from llmscaler.sidecar.balancer.moves import Moves, TranscriptBudget
from llmscaler.sidecar.balancer.proxy import BalancerProxy, Parts
from llmscaler.sidecar.balancer.queue import BalancerQueue
from llmscaler.sidecar.http.messages import HttpError
from llmscaler.sidecar.load_feed import LoadFeed
from llmscaler.sidecar.metrics import Readings
from llmscaler.sidecar.pod import OperatorConnection, PodEnv
from llmscaler.sidecar.roles.serving import ServingRole

# An idle connection is closed before uvicorn's, and the sidecar's, would be.
KEEPALIVE_SECONDS = 2


class BalancerRole(ServingRole):
    def __init__(self, config: SidecarConfig, pod: PodEnv, operator: OperatorConnection) -> None:
        super().__init__(config, operator)
        self._config, self._pod = config, pod
        self._is_activator = config.role != "Balancer"
        # It only bridges a gap: every client should find an engine with its next request.
        self.tracker.moving_clients = self._is_activator
        self._has_served = self._is_activator
        self._client = httpx.AsyncClient(
            transport=PlainTransport(keepalive_seconds=KEEPALIVE_SECONDS)
        )
        self._members = Members(self._client)
        self._queue = BalancerQueue(
            self._members, self._balancing_of(Intent()), gives_up=not self._is_activator
        )
        self._keys = ApiKeys(config.deployment, config.api_key_path)
        self._metrics = BalancerMetrics(config.deployment)
        self.load_feed: LoadFeed | None = self._queue.feed

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        config, members = self._config, self._members
        keys = None if self._is_activator else KeyCheck(members, self._client, self._keys)
        moves, transcripts = Moves(members, self._queue), TranscriptBudget()
        parts = Parts(members, self._queue, moves, transcripts, self._metrics, keys, self._stand_in)
        proxy = BalancerProxy(ENGINES[config.engine], self.tracker, config.extra_paths or (), parts)
        self._resume()
        async with (
            self._client,
            aclosing(members),
            in_background(moves.run(), transcripts.run(), self._keys.run()),
            proxy.listening(self._pod.listen_on, names.PROXY_PORT),
        ):
            yield

    def apply(self, intent: Intent) -> None:
        super().apply(intent)
        self.tracker.moving_clients |= self._is_activator
        balancing = self._queue.settings = self._balancing_of(intent)
        self._queue.target, self._keys.keyring = intent.target, intent.keyring or Keyring()
        self._members.follow(balancing)

    def state(self) -> SidecarState:
        is_cut_off = self._members.listed and not self._serves()
        problem = f"it reaches no engine on port {names.CONTROL_PORT}" if is_cut_off else None
        return merged(super().state(), SidecarState(problem=problem, api_key=self._keys.digest))

    def metrics(self) -> Readings:
        # A request that has been passed on is counted by the sidecar that has it now.
        held, others = self.tracker.load.queued, self._metrics.collect(self._members.listed)
        return Readings(in_flight=held, queued=held, others=others + self.tracker.timing.collect())

    def _resume(self) -> None:
        """After a restart, the operator may not be there to send the intent again."""
        if path := self._config.progress_path:
            with suppress(FileNotFoundError, ValidationError):
                self.apply(Progress.model_validate_json(Path(path).read_bytes()).intent)

    def _serves(self) -> bool:
        """One that cannot reach the engines must not take their place in the Service."""
        members = self._members
        if self.intent.balancing and (members.has_heard or not members.listed):
            self._has_served = True
        return self._has_served

    def _balancing_of(self, intent: Intent) -> Balancing:
        """An older operator names only the addresses."""
        return intent.balancing or Balancing(
            members=dict.fromkeys(intent.upstreams or [], ""),
            max_queued_requests=Balancer().max_queued_requests,
            queue_timeout_seconds=self._config.health.startup_timeout_seconds,
            binds_late=False,
        )

    def _stand_in(self, path: str) -> bytes:
        """A sleeping model is a healthy one, and looking at it does not wake it."""
        cards = self._queue.settings.models or [{"id": self._config.served_model}]
        defaults = {"object": "model", "created": 0, "owned_by": "llmscaler"}
        models = [card | (defaults | card) for card in cards if card.get("id")]
        responses = {
            "/v1/models": {"object": "list", "data": models},
            "/api/tags": {"models": [{"name": each["id"], "model": each["id"]} for each in models]},
            **{f"/v1/models/{model['id']}": model for model in models},
        }
        if response := responses.get(unquote(path)):
            return json.dumps(response).encode()
        if path.startswith("/v1/models/"):
            raise HttpError(HTTPStatus.NOT_FOUND, "there is no such model")
        return b""
