"""Stands in for every sidecar of a fleet: all serve, and their load never stops changing.

The sidecar's own rule decides when a change is reported.
"""

import random
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime

from aiohttp import web

from llmscaler.api import names, sidecar
from llmscaler.api.sidecar import Load, SidecarState
from llmscaler.sidecar.control import LOAD_REPORT_SECONDS, LOOK_SECONDS, next_look, report_interval

# Any four of these add up to what four ranks carry at the default target of 32.
IN_FLIGHT = range(25, 33)
LOOKS_PER_CHANGE = round(LOAD_REPORT_SECONDS / LOOK_SECONDS)


class StandIns:
    def __init__(self) -> None:
        self.followed = 0
        self.reports = 0
        self._random = random.Random(0)

    @asynccontextmanager
    async def listening(self, ips: Sequence[str]) -> AsyncIterator[None]:
        app = web.Application()
        app.add_routes([web.get(sidecar.WATCH_PATH, self._watch)])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        try:
            for ip in ips:
                await web.TCPSite(runner, ip, names.CONTROL_PORT).start()
            yield
        finally:
            await runner.cleanup()

    async def _watch(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse()
        # Their heartbeats fall on different looks, as those of real ones do.
        looks = self._random.randint(1, round(sidecar.HEARTBEAT_SECONDS / LOOK_SECONDS))
        sent, waited = None, 0
        self.followed += 1
        try:
            with suppress(ConnectionError):
                await response.prepare(request)
                while True:
                    if waited * LOOK_SECONDS >= report_interval(state := self._state(), sent):
                        await response.write(state.to_json().encode() + b"\n")
                        sent, waited = state, 0
                        self.reports += 1
                    await next_look(skipping=looks - 1)
                    looks, waited = LOOKS_PER_CHANGE, waited + looks
        finally:
            self.followed -= 1
        return response

    def _state(self) -> SidecarState:
        load = Load(
            in_flight=self._random.choice(IN_FLIGHT),
            last_active=datetime.now(UTC),
            waiting_in_engine=0,
            kv_cache=self._random.uniform(0.3, 0.6),
        )
        return SidecarState(serving=True, load=load)
