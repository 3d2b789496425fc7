"""The sidecar's second port: commands from the operator, probes and hooks from the kubelet."""

import asyncio
import hmac
import time
from contextlib import AbstractAsyncContextManager

from aiohttp import hdrs, web
from pydantic import ValidationError

from llmscaler.api import names, sidecar
from llmscaler.api.base import Json
from llmscaler.api.sidecar import Intent, SidecarConfig, SidecarState
from llmscaler.api.signing import RefusedError, Verifier
from llmscaler.serving import listening
from llmscaler.sidecar import metrics
from llmscaler.sidecar.duty import Duty
from llmscaler.sidecar.presence import OperatorPresence

LOOK_SECONDS = 0.1
LOAD_REPORT_SECONDS = 0.5


class Control:
    def __init__(
        self, duty: Duty, operator: OperatorPresence, verifier: Verifier, config: SidecarConfig
    ) -> None:
        self.engine_stopped = False
        self._duty = duty
        self._operator = operator
        self._verifier = verifier
        self._config = config

    def listening(self, host: str | None) -> AbstractAsyncContextManager[None]:
        app = web.Application()
        app.router.add_put(sidecar.INTENT_PATH, self._put_intent)
        app.router.add_get(sidecar.WATCH_PATH, self._watch)
        app.router.add_get(sidecar.STATE_PATH, self._get_state)
        app.router.add_get(sidecar.METRICS_PATH, self._metrics)
        app.router.add_get(sidecar.STARTED_PATH, self._started)
        app.router.add_get(sidecar.READY_PATH, self._ready)
        app.router.add_get(sidecar.PRE_STOP_PATH, self._pre_stop)
        return listening(app, names.CONTROL_PORT, host)

    def state(self) -> SidecarState:
        return self._duty.state().model_copy(update={"engine_stopped": self.engine_stopped})

    def _claims(self, request: web.Request) -> Json:
        try:
            return self._verifier.claims(request.headers.get(hdrs.AUTHORIZATION))
        except RefusedError as error:
            raise web.HTTPForbidden(text=str(error)) from error

    async def _put_intent(self, request: web.Request) -> web.Response:
        try:
            intent = Intent.model_validate(self._claims(request).get("intent"))
        except ValidationError as error:
            raise web.HTTPBadRequest(text="the command holds no intent") from error
        if intent.serial < self.state().intent.serial:
            raise web.HTTPConflict(text="a later intent has already arrived")
        self._duty.obey(intent)
        return web.Response(status=web.HTTPNoContent.status_code)

    async def _watch(self, request: web.Request) -> web.StreamResponse:
        """One line of JSON for each change of state, and as a heartbeat."""
        self._claims(request)
        response = web.StreamResponse(headers={hdrs.CONTENT_TYPE: "application/x-ndjson"})
        await response.prepare(request)
        sent, sent_at = None, 0.0
        with self._operator.watching():
            while True:
                state = self.state()
                patience = sidecar.HEARTBEAT_SECONDS if state == sent else LOAD_REPORT_SECONDS
                if _is_urgent(state, sent) or time.monotonic() - sent_at >= patience:
                    await response.write(state.to_json().encode() + b"\n")
                    sent, sent_at = state, time.monotonic()
                await asyncio.sleep(LOOK_SECONDS)

    async def _get_state(self, _: web.Request) -> web.Response:
        # The engine's own words can quote its configuration, and anyone may ask here.
        public = self.state().model_copy(update={"problem": None})
        return web.json_response(text=public.to_json())

    async def _metrics(self, _: web.Request) -> web.Response:
        page = metrics.page(self._config.deployment, self._duty.metrics())
        return web.Response(body=page, headers={hdrs.CONTENT_TYPE: metrics.CONTENT_TYPE})

    async def _started(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _ready(self, _: web.Request) -> web.Response:
        if not self._duty.ready():
            raise web.HTTPServiceUnavailable
        return web.Response()

    async def _pre_stop(self, request: web.Request) -> web.Response:
        token = request.headers.get(sidecar.HOOK_HEADER, "").encode(errors="replace")
        if not hmac.compare_digest(token, self._config.hook_token.encode()):
            raise web.HTTPForbidden(text="wrong hook token")
        await self._duty.pre_stop()
        return web.Response()


def _is_urgent(state: SidecarState, sent: SidecarState | None) -> bool:
    """The first request to be queued may be waiting for the model to wake."""
    first_queued = bool(sent and state.load.queued and not sent.load.queued)
    return first_queued or state.differs_beyond_load(sent)
