"""The duty of a pod whose engine takes requests: a replica, or an elastic engine's leader."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx

from llmscaler.api import names
from llmscaler.api.sidecar import SidecarConfig, SidecarState
from llmscaler.engines import ENGINES
from llmscaler.sidecar.front import Front
from llmscaler.sidecar.health import EngineHealth
from llmscaler.sidecar.presence import OperatorPresence
from llmscaler.sidecar.proxy import Proxy
from llmscaler.sidecar.resize import Resizer
from llmscaler.sidecar.surroundings import Surroundings
from llmscaler.sidecar.valve import Valve
from llmscaler.tasks import in_background

# A probe queues behind real requests, so it gets as long as a slow one of those.
PROBE_TIMEOUT_SECONDS = 120
DASHBOARD_TIMEOUT_SECONDS = 10
# A request may wait out the emptying of the ranks, and then this long for the commit.
COMMIT_SECONDS = 120


class Leader(Front):
    def __init__(
        self, config: SidecarConfig, pod: Surroundings, operator: OperatorPresence
    ) -> None:
        self._pod = pod
        self._client = _local_client(pod.engine_url, pod.api_key, PROBE_TIMEOUT_SECONDS)
        self._dashboard = _local_client(pod.dashboard_url, pod.ray_token, DASHBOARD_TIMEOUT_SECONDS)
        self._health = EngineHealth(self._client, config.health.probe)
        super().__init__(config.drain, operator, serving=lambda: self._health.serving)
        self._engine = ENGINES[config.engine]
        self._valve = Valve([pod.engine_url], config.drain.timeout_seconds + COMMIT_SECONDS)
        self._resizer: Resizer | None = None
        if config.gpus_per_elastic_rank:
            self._resizer = Resizer(
                engine=self._engine,
                client=self._client,
                dashboard=self._dashboard,
                health=self._health,
                traffic=self.traffic,
                valve=self._valve,
                target=lambda: self.intent.ranks,
                gpus_per_rank=config.gpus_per_elastic_rank,
                empty_seconds=config.drain.timeout_seconds,
                call_seconds=config.health.startup_timeout_seconds,
            )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        resizer = self._resizer
        on_turned_away = resizer.on_turned_away if resizer else None
        proxy = Proxy(self._engine, self.traffic, self._valve, on_turned_away)
        async with (
            self._client,
            self._dashboard,
            proxy.listening(self._pod.listen_on, names.PROXY_PORT),
            in_background(self._health.run(), *([resizer.run()] if resizer else [])),
        ):
            yield

    def state(self) -> SidecarState:
        state = super().state()
        details: dict[str, object] = {"problem": self._health.problem}
        if resizer := self._resizer:
            details |= {
                "placement": resizer.placement,
                "resize": resizer.resize,
                "cut": state.cut + resizer.cut,
            }
        return state.model_copy(update=details)


def _local_client(url: str, token: str | None, timeout: float) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        base_url=url,
        # A Secret made from a file often ends in a newline, which no header may hold.
        headers={"Authorization": f"Bearer {token.strip()}"} if token else {},
        timeout=timeout,
        limits=httpx.Limits(keepalive_expiry=2),
        # Plain HTTP on loopback: no proxy applies, and loading certificates would slow the start.
        trust_env=False,
        verify=False,
    )
