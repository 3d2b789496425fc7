"""A pod that lends its GPUs to an engine and takes no requests itself."""

import asyncio
import logging
import time
from contextlib import AbstractAsyncContextManager, nullcontext

import httpx
from pydantic import ValidationError

from llmscaler.api import names, sidecar
from llmscaler.api.sidecar import Intent, SidecarConfig, SidecarState
from llmscaler.protocol.resize import may_hold_rank
from llmscaler.sidecar.load_feed import LoadFeed
from llmscaler.sidecar.metrics import Readings
from llmscaler.sidecar.pod import leader_ip
from llmscaler.sidecar.roles.base import LAUNCHER_START_SECONDS

log = logging.getLogger(__name__)

# One each second.
ATTEMPTS = 15


class FollowerRole:
    load_feed: LoadFeed | None = None

    def __init__(self, config: SidecarConfig, pod_ip: str) -> None:
        self._config = config
        self._pod_ip = pod_ip
        self._intent = Intent()
        self._terminating = False

    def running(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def apply(self, intent: Intent) -> None:
        self._intent = intent
        self._config = self._config.updated(intent.settings)

    def state(self) -> SidecarState:
        return SidecarState(intent=self._intent, terminating=self._terminating)

    def metrics(self) -> Readings:
        return Readings()

    def ready(self) -> bool:
        return True

    async def pre_stop(self) -> None:
        """Losing one rank kills the whole engine, so a pod that holds one drains all of it."""
        self._terminating = True
        url = f"http://{names.host_port(leader_ip(self._config), names.CONTROL_PORT)}"
        async with httpx.AsyncClient(base_url=url, trust_env=False) as leader:
            state = await self._state_of(leader)
            if state and state.serving and self._may_hold_rank(state):
                await self._drain_engine(leader)
        if not (state and state.placement and self._pod_ip in state.placement.node_ips):
            await asyncio.sleep(LAUNCHER_START_SECONDS)

    async def engine_exit(self) -> None:
        pass

    def _may_hold_rank(self, leader: SidecarState) -> bool:
        if leader.placement is None and self._intent.ranks == 0:
            return False
        return may_hold_rank(leader, self._pod_ip)

    async def _drain_engine(self, leader: httpx.AsyncClient) -> None:
        log.info("this pod holds a rank: draining the whole engine")
        headers = {sidecar.HOOK_HEADER: self._config.hook_token}
        deadline = time.monotonic() + self._config.drain.total_seconds + 1
        for _ in range(ATTEMPTS):
            if (left := deadline - time.monotonic()) <= 0:
                return
            try:
                await leader.get(sidecar.PRE_STOP_PATH, headers=headers, timeout=left)
            except httpx.HTTPError as error:
                # A sidecar that restarts forgets the drain, and takes requests again.
                log.info("the leader did not finish its drain: %r", error)
                await asyncio.sleep(1)
            else:
                return

    async def _state_of(self, leader: httpx.AsyncClient) -> SidecarState | None:
        """Draining the engine cannot be cancelled, so one unknown placement must not cause it."""
        state = None
        for _ in range(ATTEMPTS):
            try:
                response = await leader.get(sidecar.STATE_PATH)
                state = SidecarState.model_validate_json(response.content)
                # Every pod of an engine with a fixed shape is needed.
                is_known = state.placement or self._config.leader_ip_path or self._intent.ranks == 0
                if is_known or not state.serving:
                    break
            except (httpx.ConnectError, httpx.ConnectTimeout, ValidationError) as error:
                log.info("no leader to wait for: %r", error)
                return None
            except httpx.HTTPError as error:
                # It is there but busy, and is taken to serve until it says otherwise.
                log.info("the leader did not answer: %r", error)
                state = state or SidecarState(serving=True)
            await asyncio.sleep(1)
        return state
