"""The leader of an elastic engine: it also reads the placement, and resizes."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from llmscaler.api.load import Departure
from llmscaler.api.sidecar import Intent, SidecarConfig, SidecarState
from llmscaler.api.spec import LiveSettings
from llmscaler.common.models import merged
from llmscaler.engines import ELASTIC_ENGINES, runtime_for
from llmscaler.protocol.resize import ResizePhase, is_hung, resize_phase
from llmscaler.sidecar.pod import OperatorConnection, PodEnv
from llmscaler.sidecar.proxy.queue import Route
from llmscaler.sidecar.resize.checkpoint import CheckpointFile
from llmscaler.sidecar.resize.placement import PlacementReader
from llmscaler.sidecar.resize.resizer import Resizer
from llmscaler.sidecar.roles.engine import EngineRole, Job, local_client, local_transport

RUNTIME_TIMEOUT_SECONDS = 10


class ElasticLeaderRole(EngineRole):
    def __init__(self, config: SidecarConfig, pod: PodEnv, operator: OperatorConnection) -> None:
        engine, runtime = ELASTIC_ENGINES[config.engine], runtime_for(config.elastic)
        url = pod.runtime_url or runtime.api_url(pod.pod_ip)
        self._runtime_api = local_client(url, pod.runtime_token, RUNTIME_TIMEOUT_SECONDS)
        self._servers = runtime.rank_servers(self._runtime_api, local_transport())
        super().__init__(config, pod, operator, self._servers)
        if self._servers:
            self._queue.pick_rank = self._least_busy
        self._reader = PlacementReader(runtime, self._runtime_api)
        self._resizer = Resizer(
            config=config,
            engine=engine,
            client=self._client,
            reader=self._reader,
            checkpoints=CheckpointFile(Path(config.launcher_path).with_name("resize.json")),
            health=self._health,
            scraper=self._scraper,
            tracker=self.tracker,
            queue=self._queue,
        )
        self._options = replace(self._options, on_turned_away=self._resizer.on_turned_away)
        self._watchdog.on_refused_probe = self._resizer.on_refused_probe

    def apply(self, intent: Intent) -> None:
        super().apply(intent)
        self._resizer.target = intent.ranks
        self._resizer.has_balancers = bool(intent.behind_balancers)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._runtime_api, super().running():
            yield

    def state(self) -> SidecarState:
        state = super().state()
        details = SidecarState(
            placement=self._reader.latest,
            placement_problem=self._reader.problem,
            resize=self._resizer.resize,
            lost_worker=self._resizer.lost_worker,
            cut=state.cut + self._resizer.cut,
        )
        return merged(state, details)

    def _jobs(self) -> list[Job]:
        workers = self._reader.watch_workers(self._health, self._resizer.on_dead_ranks)
        jobs = [*super()._jobs(), self._resizer.run(), workers]
        return [*jobs, self._servers.watch()] if self._servers else jobs

    def _least_busy(self, below: int | None) -> Route:
        assert self._servers
        origins, busy = self._servers.origins, Counter(self.tracker.ranks_of.values())
        ranks = (rank for rank in origins if below is None or rank < below)
        rank = min(ranks, key=busy.__getitem__, default=0)
        return Route(origins.get(rank, self._queue.origin), rank=rank)

    def _use(self, settings: LiveSettings) -> None:
        super()._use(settings)
        self._resizer.use(settings)

    def _departure(self) -> Departure | None:
        if is_hung(self._resizer):
            return Departure(cause="stall")
        if not self._resizer.waits_for_requests:
            return super()._departure()
        may_set_aside = self._resizer.continues_replies and not self.tracker.direct
        return Departure(cause="resize", may_set_aside=may_set_aside)

    def _is_stuck(self) -> bool:
        may_fail_over = self._queue.has_peers or self.tracker.failed_over
        return (is_hung(self._resizer) and not may_fail_over) or super()._is_stuck()

    def _has_work(self) -> bool:
        never_answered = self.tracker.in_flight if self._resizer.dead else 0
        if self.tracker.requests > never_answered:
            return True
        return not (is_hung(self._resizer) or self._scraper.shows_no_background_work())

    def _is_excused(self) -> bool:
        committing = resize_phase(self._resizer) is ResizePhase.CALLING and not self._queue.is_open
        return committing or is_hung(self._resizer) or super()._is_excused()

    def _ranks(self) -> int | None:
        return self._reader.latest.size if self._reader.latest else None
