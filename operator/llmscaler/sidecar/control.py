"""The sidecar's second port: commands from the operator, probes and hooks from the kubelet."""

import asyncio
import hmac
import math
import socket
import time
from contextlib import AbstractAsyncContextManager, aclosing
from http import HTTPStatus

from pydantic import ValidationError

from llmscaler.api import names, sidecar
from llmscaler.api.base import Json
from llmscaler.api.sidecar import Intent, SidecarConfig, SidecarState
from llmscaler.api.signing import RefusedError, Verifier
from llmscaler.common.models import merged
from llmscaler.sidecar import metrics, settings_file
from llmscaler.sidecar.http.downstream import Downstream
from llmscaler.sidecar.http.limits import CONTROL_LIMITS, Budget
from llmscaler.sidecar.http.listener import accepting
from llmscaler.sidecar.http.messages import HttpError, Request
from llmscaler.sidecar.pod import OperatorConnection, leader_ip
from llmscaler.sidecar.roles.base import Role

# The kubelet can write the leader's address into our file while it still works from an older copy
# of the pod, and would then start the engine with an empty variable.
POD_SYNC_SECONDS = 3
LOOK_SECONDS = 0.1
LOAD_REPORT_SECONDS = 0.5
# A load that has risen by this share, and by this many requests, is told at once.
SURGE_SHARE, SURGE_REQUESTS = 0.25, 8
LINES_OF_JSON = ((b"Content-Type", b"application/x-ndjson"),)


class Control:
    def __init__(
        self, role: Role, operator: OperatorConnection, verifier: Verifier, config: SidecarConfig
    ) -> None:
        self.engine_stopped = False
        self._role = role
        self._operator = operator
        self._verifier = verifier
        self._config = config
        self._started_at = math.inf if config.leader_ip_path else 0
        self._budget = Budget(CONTROL_LIMITS)
        self._routes = {
            (b"PUT", sidecar.INTENT_PATH): self._put_intent,
            (b"GET", sidecar.WATCH_PATH): self._watch,
            (b"GET", sidecar.STATE_PATH): self._get_state,
            (b"GET", sidecar.LOAD_PATH): self._load,
            (b"GET", sidecar.METRICS_PATH): self._metrics,
            (b"GET", sidecar.STARTED_PATH): self._started,
            (b"GET", sidecar.READY_PATH): self._ready,
            (b"GET", sidecar.PRE_STOP_PATH): self._pre_stop,
        }

    def listening(self, host: str | None) -> AbstractAsyncContextManager[None]:
        """On the proxy's server: a second one would cost every pod 9 MiB and a slower start."""
        return accepting(host, names.CONTROL_PORT, self._serve, CONTROL_LIMITS.accepted_at_once)

    def state(self) -> SidecarState:
        ours = SidecarState(protocol=sidecar.PROTOCOL, engine_stopped=self.engine_stopped)
        return merged(self._role.state(), ours)

    async def _serve(self, sock: socket.socket) -> None:
        await (await Downstream.over(sock, self._budget)).serve(self._handle)

    async def _handle(self, client: Downstream, request: Request) -> None:
        if not (route := self._routes.get((request.method, request.path))):
            raise HttpError(HTTPStatus.NOT_FOUND, "the sidecar has no such route")
        await route(client, request)

    def _claims(self, request: Request) -> Json:
        try:
            return self._verifier.claims(request.values.get(b"authorization", b"").decode("latin1"))
        except RefusedError as error:
            raise HttpError(HTTPStatus.FORBIDDEN, str(error)) from error

    async def _put_intent(self, client: Downstream, request: Request) -> None:
        try:
            intent = Intent.model_validate(self._claims(request).get("intent"))
        except ValidationError as error:
            raise HttpError(HTTPStatus.BAD_REQUEST, "the command holds no intent") from error
        last = self.state().intent
        if intent.serial < last.serial:
            raise HttpError(HTTPStatus.CONFLICT, "a later intent has already arrived")
        self._role.apply(intent)
        if intent.settings and intent.settings != last.settings:
            settings_file.write(self._config, intent.settings)
        client.answer(HTTPStatus.NO_CONTENT)

    async def _watch(self, client: Downstream, request: Request) -> None:
        """One line of JSON for each change of state, and as a heartbeat."""
        self._claims(request)
        client.begin(HTTPStatus.OK, LINES_OF_JSON, None, last=True)
        sent, sent_at = None, 0.0
        with self._operator.watching():
            while True:
                state = self.state()
                if round(time.monotonic() - sent_at, 1) >= report_interval(state, sent):
                    client.send(state.to_json().encode() + b"\n")
                    await client.flush()
                    sent, sent_at = state, time.monotonic()
                await next_look()

    async def _load(self, client: Downstream, _: Request) -> None:
        """For balancers, which hold no key and must not count as the operator."""
        if (feed := self._role.load_feed) is None:
            raise HttpError(HTTPStatus.NOT_FOUND, "this pod takes no requests")
        client.begin(HTTPStatus.OK, LINES_OF_JSON, None, last=True)
        async with aclosing(feed.reports()) as reports:
            async for report in reports:
                client.send(report.to_json().encode() + b"\n")
                await client.flush()

    async def _get_state(self, client: Downstream, _: Request) -> None:
        # The engine's own words can quote its configuration, and anyone may ask here.
        state = self.state()
        hidden = SidecarState(
            intent=merged(state.intent, Intent(balancing=None, keyring=None, adapters=None)),
            problem=None,
            probe_problem=None,
            models=None,
            api_key=None,
            adapters=None,
            adapter_problems=None,
        )
        public = merged(state, hidden)
        client.answer(HTTPStatus.OK, public.to_json().encode())

    async def _metrics(self, client: Downstream, _: Request) -> None:
        page = metrics.page(self._config.deployment, self._role.metrics())
        client.answer(HTTPStatus.OK, page, metrics.CONTENT_TYPE)

    async def _started(self, client: Downstream, _: Request) -> None:
        if self._started_at == math.inf and leader_ip(self._config):
            self._started_at = time.monotonic() + POD_SYNC_SECONDS
        has_started = time.monotonic() >= self._started_at
        client.answer(HTTPStatus.OK if has_started else HTTPStatus.SERVICE_UNAVAILABLE)

    async def _ready(self, client: Downstream, _: Request) -> None:
        client.answer(HTTPStatus.OK if self._role.ready() else HTTPStatus.SERVICE_UNAVAILABLE)

    async def _pre_stop(self, client: Downstream, request: Request) -> None:
        token = request.values.get(sidecar.HOOK_HEADER.lower().encode(), b"")
        if not hmac.compare_digest(token, self._config.hook_token.encode()):
            raise HttpError(HTTPStatus.FORBIDDEN, "wrong hook token")
        await self._role.pre_stop()
        client.answer(HTTPStatus.OK)


async def next_look(skipping: int = 0) -> None:
    """By the wall clock, so that the operator wakes once for the reports of many pods."""
    # A timer may fire a little early, which must not count as the look before.
    late_by = (time.time() + LOOK_SECONDS / 10) % LOOK_SECONDS
    await asyncio.sleep((1 + skipping) * LOOK_SECONDS - late_by + LOOK_SECONDS / 10)


def report_interval(state: SidecarState, sent: SidecarState | None) -> float:
    """How long after the report of `sent` that of `state` is due."""
    if sent is None or state.differs_beyond_load(sent):
        return 0
    # The first request to be queued may be waiting for the model to wake.
    if state.load.queued and not sent.load.queued:
        return 0
    # Requests that have gone on to an engine would count twice.
    if state.load.queued < sent.load.queued:
        return 0
    rise = state.load.requests - sent.load.requests
    # Reading reports is most of a large operator's work, so a slight rise waits. A fall may not:
    # a client that has moved to another pod would count twice.
    if state == sent or 0 <= rise < SURGE_SHARE * sent.load.requests:
        return sidecar.HEARTBEAT_SECONDS
    return 0 if rise >= SURGE_REQUESTS else LOAD_REPORT_SECONDS
