"""A pod whose engine takes requests."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any

import httpx

from llmscaler.api import names
from llmscaler.api.load import Departure
from llmscaler.api.redaction import redacted
from llmscaler.api.sidecar import Intent, Keyring, Load, SidecarConfig, SidecarState
from llmscaler.api.spec import LiveSettings
from llmscaler.common.http_client import PlainTransport
from llmscaler.common.models import merged
from llmscaler.common.tasks import POLL_SECONDS, in_background
from llmscaler.engines import ENGINES
from llmscaler.engines.base import HasAdapters
from llmscaler.sidecar.adapters import Adapters
from llmscaler.sidecar.api_keys import ApiKeys, EngineKey
from llmscaler.sidecar.health.probe import EngineHealth
from llmscaler.sidecar.health.scraper import Scraper
from llmscaler.sidecar.health.watchdog import Watchdog
from llmscaler.sidecar.load_feed import LoadFeed
from llmscaler.sidecar.metrics import Readings
from llmscaler.sidecar.pod import OperatorConnection, PodEnv
from llmscaler.sidecar.proxy.intake import Intake
from llmscaler.sidecar.proxy.metrics_page import MetricsPage
from llmscaler.sidecar.proxy.proxy import Proxy, ProxyOptions
from llmscaler.sidecar.proxy.queue import RequestQueue
from llmscaler.sidecar.resize.resizer import commit_seconds
from llmscaler.sidecar.roles.serving import ServingRole

# A probe queues behind real requests, so it gets as long as a slow one of those.
PROBE_TIMEOUT_SECONDS = 120
# An engine's page of metrics grows with its ranks.
MAX_RESPONSE_BYTES = 32 << 20

Job = Coroutine[Any, Any, None]


class EngineRole(ServingRole):
    def __init__(
        self,
        config: SidecarConfig,
        pod: PodEnv,
        operator: OperatorConnection,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        super().__init__(config, operator)
        self._pod = pod
        self._data_parallel = config.data_parallel or 1
        self._let_go = asyncio.Event()
        self._engine = ENGINES[config.engine]
        self._client = local_client(pod.engine_url, None, PROBE_TIMEOUT_SECONDS, transport)
        self._health = EngineHealth(self._engine, self._client, config.health.probe)
        self._queue = RequestQueue(pod.engine_url, commit_seconds(config))
        folder = Path(config.launcher_path).parent
        self._keys = ApiKeys(config.deployment, config.api_key_path, pod.api_key)
        self._engine_key = EngineKey(self._keys, pod.api_key, folder / "engine-key.json")
        self._use_engine_key()
        self._health.prepared, self._health.on_wrong_key = self._prepared, self._try_another_key
        self._adapters: Adapters | None = None
        if config.has_adapters and isinstance(engine := self._engine, HasAdapters):
            self._adapters = Adapters(
                engine,
                self._client,
                self.tracker,
                folder / "adapters.json",
                lambda: self._drain.spec.timeout_seconds,
            )
        self._options = ProxyOptions(
            keys=self._keys,
            engine_key=self._engine_key,
            metrics_page=self._engine.pool_gauges
            and MetricsPage(self._engine, self._client, self.tracker, self._ranks),
            extra_paths=config.extra_paths or (),
            is_serving=self._serves,
        )
        unresponsive_seconds = config.health.unresponsive_seconds
        self._scraper = Scraper(
            self._engine, self._client, self.tracker, self._queue, unresponsive_seconds
        )
        self._watchdog = Watchdog(
            self._health,
            self._scraper,
            self.tracker,
            self._is_excused,
            config.on_gpu,
            unresponsive_seconds,
            watches_each_rank=self._data_parallel > 1,
        )
        self._intake = intake = Intake(pod.pod_uid, self._queue, has_gauges=self._engine.has_gauges)
        intake.is_accepting, intake.ranks = self._is_accepting, self._ranks
        intake.departure = self._departure
        intake.ask_for_reading, self._scraper.on_reading = self._scraper.hurry, intake.note_gauges
        self._scraper.on_look = lambda: intake.note_effort(
            self._scraper.latest, self.tracker.chunks
        )
        self.load_feed: LoadFeed | None = intake.feed

    def apply(self, intent: Intent) -> None:
        if intent.settings and intent.settings != self.intent.settings:
            self._use(intent.settings)
        if intent.target != self.intent.target:
            self._intake.aim_at(intent.target)
        super().apply(intent)
        self._keys.keyring = intent.keyring or Keyring()
        if self._adapters:
            self._adapters.want(intent.adapters)
        peers = (names.host_port(ip, names.PROXY_PORT) for ip in intent.upstreams or [])
        self._queue.fail_over_to([f"http://{peer}" for peer in peers])

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        proxy = Proxy(self._engine, self.tracker, self._queue, self._intake, self._options)
        async with (
            self._client,
            proxy.listening(self._pod.listen_on, names.PROXY_PORT),
            in_background(self._run_jobs(), self._keys.run()),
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

    def state(self) -> SidecarState:
        state, gauges = super().state(), self._scraper.latest
        effort = self._intake.effort.totals if self.intent.target else None
        problem = self._health.problem or self._watchdog.problem
        probe_problem = self._health.new_probe_problem
        failed = adapters.problems if (adapters := self._adapters) else {}
        details = SidecarState(
            problem=problem and self._redacted(problem),
            probe=self._health.kind,
            probe_problem=probe_problem and self._redacted(probe_problem),
            stalled_since=self._watchdog.stalled_since,
            recovered_at=self._watchdog.recovered_at,
            unresponsive=self._watchdog.unresponsive,
            dead=self._watchdog.dead,
            lost_worker=self.intent.lost_member,
            models=self._health.models,
            serving_since=self._health.serving_since,
            api_key=self._keys.digest,
            adapters=dict(adapters.loaded) if adapters else None,
            adapter_problems={name: self._redacted(each) for name, each in failed.items()} or None,
            called_directly=bool(self.intent.behind_balancers and self.tracker.called_directly),
            load=merged(
                state.load,
                Load(waiting_in_engine=gauges.waiting, kv_cache=gauges.kv_cache, effort=effort),
            ),
        )
        return merged(state, details)

    def metrics(self) -> Readings:
        load, ranks = self.state().load, self._ranks() if self._health.serving else 0
        return Readings(
            in_flight=load.requests,
            queued=load.waiting,
            kv_cache=load.kv_cache,
            ranks=ranks and ranks // self._data_parallel,
            responses=self.tracker.responses_by_status,
            others=self.tracker.timing.collect(),
        )

    async def _run_jobs(self) -> None:
        async with in_background(*self._jobs()):
            await self._let_go.wait()

    def _jobs(self) -> list[Job]:
        return [
            self._health.run(),
            self._health.try_new_probes(),
            self._scraper.run(self._health, self._ranks),
            self._watchdog.run(),
        ]

    @asynccontextmanager
    async def _prepared(self) -> AsyncIterator[None]:
        self._engine_key.save()
        async with self._adapters.in_step() if self._adapters else nullcontext():
            yield

    def _try_another_key(self) -> None:
        self._engine_key.try_another()
        self._use_engine_key()

    def _use_engine_key(self) -> None:
        if key := self._engine_key.value:
            self._client.headers["Authorization"] = f"Bearer {key}"

    def _redacted(self, text: str) -> str:
        return redacted(text, self._engine_key.value)

    def _use(self, settings: LiveSettings) -> None:
        self._health.want(settings.health.probe)
        self._watchdog.unresponsive_seconds = settings.health.unresponsive_seconds
        self._scraper.unresponsive_seconds = settings.health.unresponsive_seconds

    def _serves(self) -> bool:
        return self._health.serving

    def _is_accepting(self) -> bool:
        is_sound = not (self._watchdog.unresponsive or self._is_stuck())
        return is_sound and self.ready() and not self.intent.draining

    def _departure(self) -> Departure | None:
        if self._watchdog.unresponsive or self._is_stuck():
            return Departure(cause="stall")
        return self._drain.departure(is_evicted=self._terminating)

    def _is_dead(self) -> bool:
        return self._watchdog.dead or self.intent.lost_member is not None

    def _has_work(self) -> bool:
        # It can go on working after it has answered.
        return super()._has_work() or not self._scraper.shows_no_background_work()

    def _is_excused(self) -> bool:
        return not self._health.serving

    def _ranks(self) -> int | None:
        return self._data_parallel


def local_transport() -> httpx.AsyncBaseTransport:
    return PlainTransport(MAX_RESPONSE_BYTES, keepalive_seconds=2)


def local_client(
    url: str, token: str | None, timeout: float, transport: httpx.AsyncBaseTransport | None = None
) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        base_url=url,
        headers={"Authorization": f"Bearer {token}"} if token else {},
        timeout=timeout,
        transport=transport or local_transport(),
    )
