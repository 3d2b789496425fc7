"""The duty of a pod whose engine takes requests: a replica, or an elastic engine's leader."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import httpx

from llmscaler.api import names
from llmscaler.api.redaction import redacted
from llmscaler.api.sidecar import Intent, SidecarConfig, SidecarState
from llmscaler.api.spec import LiveSettings
from llmscaler.engines import ELASTIC_ENGINES, ENGINES
from llmscaler.replies import PlainTransport
from llmscaler.sidecar.front import Front
from llmscaler.sidecar.gauges import GaugeReader
from llmscaler.sidecar.health import EngineHealth
from llmscaler.sidecar.journal import Journal
from llmscaler.sidecar.metrics import Readings
from llmscaler.sidecar.placement import PlacementReader
from llmscaler.sidecar.presence import OperatorPresence
from llmscaler.sidecar.proxy import Proxy, Role
from llmscaler.sidecar.resize import Resizer, commit_seconds
from llmscaler.sidecar.surroundings import Surroundings
from llmscaler.sidecar.valve import Valve
from llmscaler.sidecar.waiting import POLL_SECONDS
from llmscaler.sidecar.watchdog import Watchdog
from llmscaler.sidecar.workers import watch_workers
from llmscaler.tasks import in_background

# A probe queues behind real requests, so it gets as long as a slow one of those.
PROBE_TIMEOUT_SECONDS = 120
DASHBOARD_TIMEOUT_SECONDS = 10
# An engine's page of metrics grows with its ranks.
MAX_REPLY_BYTES = 32 << 20


class Leader(Front):
    def __init__(
        self, config: SidecarConfig, pod: Surroundings, operator: OperatorPresence
    ) -> None:
        self._pod = pod
        self._let_go = asyncio.Event()
        self._client = _local_client(pod.engine_url, pod.api_key, PROBE_TIMEOUT_SECONDS)
        self._dashboard = _local_client(pod.dashboard_url, pod.ray_token, DASHBOARD_TIMEOUT_SECONDS)
        self._health = EngineHealth(self._client, config.health.probe)
        super().__init__(
            config.drain,
            operator,
            serving=lambda: self._health.serving,
            frozen=self._has_no_way_out,
            hopeless=lambda: self.traffic.in_flight if self._resizer and self._resizer.dead else 0,
            engine_is_idle=lambda: self._wedged or self._gauges.shows_no_background_work(),
        )
        self._engine = ENGINES[config.engine]
        self._extra_paths = config.extra_paths or ()
        self._valve = Valve([pod.engine_url], commit_seconds(config))
        self._gauges: GaugeReader = GaugeReader(
            self._engine,
            self._client,
            self.traffic,
            self._valve,
            config.health.unresponsive_seconds,
        )
        self._watchdog: Watchdog = Watchdog(
            self._health,
            self._gauges,
            self.traffic,
            self._is_excused,
            self._on_refused_probe,
            config.on_gpu,
            config.health.unresponsive_seconds,
        )
        self._resizer: Resizer | None = None
        if config.gpus_per_elastic_rank:
            self._resizer = Resizer(
                config=config,
                engine=ELASTIC_ENGINES[config.engine],
                client=self._client,
                placement=PlacementReader(self._dashboard),
                journal=Journal(Path(config.launcher_path).with_name("resize.json")),
                health=self._health,
                traffic=self.traffic,
                valve=self._valve,
                target=lambda: self.intent.ranks,
                engine_is_idle=self._gauges.shows_no_background_work,
            )

    def obey(self, intent: Intent) -> None:
        if intent.settings and intent.settings != self.intent.settings:
            self._use(intent.settings)
        super().obey(intent)
        peers = (names.host_port(ip, names.PROXY_PORT) for ip in intent.upstreams or [])
        self._valve.detour_to([f"http://{peer}" for peer in peers])

    def _use(self, settings: LiveSettings) -> None:
        self._health.want(settings.health.probe)
        self._watchdog.unresponsive_seconds = settings.health.unresponsive_seconds
        self._gauges.unresponsive_seconds = settings.health.unresponsive_seconds
        if self._resizer:
            self._resizer.use(settings)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        resizer = self._resizer
        role = Role(
            api_key=self._pod.api_key, extra_paths=self._extra_paths, is_serving=self._serving
        )
        if resizer:
            role = replace(role, on_turned_away=resizer.on_turned_away)
        proxy = Proxy(self._engine, self.traffic, self._valve, role)
        async with (
            self._client,
            self._dashboard,
            proxy.listening(self._pod.listen_on, names.PROXY_PORT),
            in_background(self._attend()),
        ):
            yield

    async def pre_stop(self) -> None:
        await super().pre_stop()
        # An engine that gets SIGTERM with a probe of ours open freezes it, and waits for us.
        self._let_go.set()

    async def engine_exit(self) -> None:
        # When the grace period runs out, the kubelet signals both containers at once.
        while self._terminating and await self._health.listens():
            await asyncio.sleep(POLL_SECONDS)

    async def _attend(self) -> None:
        jobs = [
            self._health.run(),
            self._health.try_new_probes(),
            self._gauges.run(self._health, self._ranks),
            self._watchdog.run(),
        ]
        if resizer := self._resizer:
            jobs.append(resizer.run())
            jobs.append(watch_workers(self._dashboard, self._health, resizer.on_dead_ranks))
        async with in_background(*jobs):
            await self._let_go.wait()

    def state(self) -> SidecarState:
        state, gauges = super().state(), self._gauges.latest
        load = {"waiting_in_engine": gauges.waiting, "kv_cache": gauges.kv_cache}
        problem = self._health.problem or self._watchdog.problem
        probe_problem = self._health.new_probe_problem
        details = {
            "problem": problem and redacted(problem, self._pod.api_key),
            "probe": self._health.kind,
            "probe_problem": probe_problem and redacted(probe_problem, self._pod.api_key),
            "stalled_since": self._watchdog.stalled_since,
            "recovered_at": self._watchdog.recovered_at,
            "unresponsive": self._watchdog.unresponsive,
            "dead": self._watchdog.dead,
            "load": state.load.model_copy(update=load),
        }
        state = state.model_copy(update=details)
        if resizer := self._resizer:
            cut = state.cut + resizer.cut
            return state.model_copy(
                update={
                    "placement": resizer.placement.latest,
                    "placement_problem": resizer.placement.problem,
                    "resize": resizer.resize,
                    "lost_worker": resizer.lost_worker,
                    "cut": cut,
                }
            )
        return state

    def metrics(self) -> Readings:
        load = self.state().load
        return Readings(
            in_flight=load.requests,
            queued=load.waiting,
            kv_cache=load.kv_cache,
            ranks=self._ranks() if self._health.serving else 0,
            replies=self.traffic.replies_by_status,
        )

    @property
    def _wedged(self) -> bool:
        return self._resizer is not None and self._resizer.wedged

    def _has_no_way_out(self) -> bool:
        """Whether waiting would save none of the open requests."""
        stuck = self._wedged and not (self._valve.has_peers or self.traffic.detoured)
        return stuck or self._watchdog.dead

    def _on_refused_probe(self, refusal: str) -> None:
        if self._resizer and self._engine.turned_away_by_resize(refusal.encode()):
            self._resizer.on_turned_away()

    def _is_excused(self) -> bool:
        resize = self._resizer.resize if self._resizer else None
        calling = resize is not None and resize.phase == "Calling"
        committing = calling and not self._valve.is_open
        return committing or self._wedged or not self._health.serving

    def _ranks(self) -> int | None:
        if self._resizer is None:
            return 1
        placement = self._resizer.placement.latest
        return placement.size if placement else None


def _local_client(url: str, token: str | None, timeout: float) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        base_url=url,
        headers={"Authorization": f"Bearer {token}"} if token else {},
        timeout=timeout,
        transport=PlainTransport(MAX_REPLY_BYTES, keepalive_seconds=2),
    )
