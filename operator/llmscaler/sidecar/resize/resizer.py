"""Brings an elastic engine to the size that the intent names, one call at a time."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import httpx

from llmscaler.api.redaction import redacted
from llmscaler.api.sidecar import Placement, Resize, SidecarConfig
from llmscaler.api.spec import LiveSettings
from llmscaler.engines.base import (
    JOIN_TIMEOUT_SECONDS,
    UNREADABLE,
    ElasticEngine,
    EngineError,
    ResizeBusyError,
    ResizeCapabilities,
    ResizeRefusedError,
)
from llmscaler.protocol.resize import ResizePhase, is_hung, resize_phase
from llmscaler.sidecar.health.probe import EngineHealth, ProbeTimeoutError, is_overload
from llmscaler.sidecar.health.scraper import Scraper
from llmscaler.sidecar.proxy.queue import RequestQueue
from llmscaler.sidecar.proxy.tracker import RequestTracker
from llmscaler.sidecar.resize.checkpoint import Checkpoint, CheckpointFile
from llmscaler.sidecar.resize.placement import PlacementReader
from llmscaler.sidecar.resize.quiesce import Quiescer

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
VERIFY_SECONDS = 30
# What a commit gets, beyond the time for the requests that it may wait for.
COMMIT_SECONDS = 120
# What open requests get before an engine that is bound to exit does so.
FINISH_SECONDS = 60


def commit_seconds(config: SidecarConfig) -> float:
    return config.drain.timeout_seconds + COMMIT_SECONDS


class UnansweredError(EngineError):
    """The call may yet take effect."""


@dataclass
class Resizer:
    config: SidecarConfig
    engine: ElasticEngine
    client: httpx.AsyncClient
    reader: PlacementReader
    checkpoints: CheckpointFile
    health: EngineHealth
    scraper: Scraper
    tracker: RequestTracker
    queue: RequestQueue

    # The size in the intent.
    target: int | None = None
    resize: Resize | None = None
    cut: int = 0
    # It failed a resize and then a probe, so what is in it will not come out.
    dead: bool = False
    lost_worker: str | None = None
    has_balancers: bool = False
    # It has just shown that it can, so replies may be set aside for the resize.
    continues_replies: bool = False
    _keeps_requests: bool = False
    _call_timeout: asyncio.Timeout | None = None
    # Why the call was given up before its deadline.
    _abandoned: str | None = None

    def __post_init__(self) -> None:
        # Before the first request is taken, and before the first state is told.
        self._unfinished = self.checkpoints.read()
        if checkpoint := self._unfinished:
            self.resize = checkpoint.resize
            if is_hung(self) or (checkpoint.resize.running and checkpoint.paused):
                self.queue.close()

    @property
    def serving(self) -> bool:
        return self.health.serving

    @property
    def placement(self) -> Placement | None:
        return self.reader.latest

    @property
    def waits_for_requests(self) -> bool:
        if not (self.resize and self.queue.resizing):
            return False
        if self.resize.phase == "Emptying":
            return True
        return self.resize.phase == "Calling" and not (self.queue.is_open or self._keeps_requests)

    async def run(self) -> None:
        if (checkpoint := self._unfinished) and checkpoint.resize.running:
            # No route tells whether a call still runs, but the same target is safe to repeat.
            log.info("resuming the resize to %d ranks", checkpoint.resize.target)
            await self._execute(checkpoint)
        while True:
            await self.reader.read(serving=self.serving)
            match resize_phase(self, self.target, self.config.gpus_per_elastic_rank or 1):
                case ResizePhase.DUE:
                    await self._begin()
                case ResizePhase.REFUSED if self.resize and self.resize.target != self.target:
                    self.resize = None
                case _:
                    await asyncio.sleep(LOOK_SECONDS)

    def use(self, settings: LiveSettings) -> None:
        """A call that has been made keeps its deadline."""
        before, self.config = commit_seconds(self.config), self.config.updated(settings)
        self.queue.max_seconds += commit_seconds(self.config) - before

    def on_turned_away(self) -> None:
        """The engine serves while it prepares; this is the first sign of the commit."""
        if (timeout := self._call_timeout) and self.queue.is_open:
            self.queue.close()
            limit = asyncio.get_running_loop().time() + commit_seconds(self.config)
            if (deadline := timeout.when()) and not timeout.expired():
                timeout.reschedule(min(deadline, limit))

    def on_refused_probe(self, refusal: str) -> None:
        if self.engine.turned_away_by_resize(refusal.encode()):
            self.on_turned_away()

    def on_dead_ranks(self, deaths: Mapping[int, str]) -> None:
        if self.lost_worker and not self.health.port_is_open:
            # The kubelet restarts it, and its runtime with it.
            self.lost_worker = None
            self._set_queue()
        # The ranks that a shrink removes are meant to die.
        resize = self.resize if self.resize and self.resize.phase in ("Calling", "Failed") else None
        rank = min((n for n in deaths if not resize or n < resize.target), default=None)
        if rank is None or self.lost_worker:
            return
        if not (resize and resize.from_ranks and rank >= resize.from_ranks):
            log.error("%s", deaths[rank])
            self.lost_worker = deaths[rank]
            self.queue.close()
            # Every step is one that all ranks take together, so none of these will ever end.
            self.cut += sum(request.cancel() for request in self.tracker.ranks_of)
        else:
            self._stop_serving_in_time()
        # The call would wait for that rank until vLLM's own time runs out.
        if (timeout := self._call_timeout) and not timeout.expired():
            self._abandoned = deaths[rank] + self._likely_cause()
            timeout.reschedule(asyncio.get_running_loop().time())

    def _seconds_since_call(self, checkpoint: Checkpoint) -> float:
        return time.time() - checkpoint.deadline + self.config.health.startup_timeout_seconds

    def _likely_cause(self) -> str:
        saved = self.checkpoints.read()
        if not saved or saved.shrinks or self._seconds_since_call(saved) < JOIN_TIMEOUT_SECONDS:
            return ""
        return f", as happens when a new rank takes over {JOIN_TIMEOUT_SECONDS} s to join"

    def _stop_serving_in_time(self) -> None:
        """The ranks that serve still wait for the one that died, and exit when that times out."""
        checkpoint = self.checkpoints.read()
        if not (checkpoint and checkpoint.resize.still_serves):
            return
        if self._seconds_since_call(checkpoint) >= JOIN_TIMEOUT_SECONDS - FINISH_SECONDS:
            self.resize = checkpoint.resize.model_copy(update={"still_serves": False})
            self.checkpoints.write(checkpoint.model_copy(update={"resize": self.resize}))
            self._set_queue()

    async def _begin(self) -> None:
        assert self.placement
        assert self.target
        size, target = self.placement.size, self.target
        self.resize = Resize(target=target, phase="Emptying")
        capabilities = await self._capabilities()
        if refusal := self._out_of_bounds(target) or capabilities.refusal:
            log.error("%s", refusal)
            self.resize = Resize(target=target, phase="Refused", message=refusal)
            return
        self._keeps_requests = capabilities.keeps_requests
        self.continues_replies = self.has_balancers and await self._can_continue_replies()
        log.info("resizing from %d to %d ranks", size, target)
        self.queue.resizing = True
        if target > size and not capabilities.serves_while_preparing:
            self.queue.max_seconds += self.config.health.startup_timeout_seconds
        if await self._quiesce(capabilities, size, target):
            shrinks = target < size
            # A shrink loads nothing, so all of its call is commit.
            seconds: float = self.config.health.startup_timeout_seconds
            seconds = min(seconds, commit_seconds(self.config)) if shrinks else seconds
            checkpoint = Checkpoint(
                resize=Resize(target=target, phase="Calling", from_ranks=size),
                shrinks=shrinks,
                paused=shrinks or not self.queue.is_open,
                deadline=time.time() + seconds,
            )
            await self._execute(checkpoint)
        else:
            log.info("the resize was taken back")
            self._end(None)

    async def _capabilities(self) -> ResizeCapabilities:
        try:
            settings = self.config.resize_settings or {}
            return await self.engine.resize_capabilities(self.client, settings)
        except (httpx.HTTPError, EngineError) as error:
            log.warning("cannot tell the engine's release, so it is emptied first: %r", error)
            return ResizeCapabilities()

    async def _can_continue_replies(self) -> bool:
        try:
            async with asyncio.timeout(VERIFY_SECONDS):
                return await self.engine.continues_replies(self.client)
        except (httpx.HTTPError, TimeoutError, *UNREADABLE) as error:
            log.warning("cannot tell whether it continues replies: %s", type(error).__name__)
            return False

    def _out_of_bounds(self, target: int) -> str | None:
        """Some releases exit on such a size. Below its launch size, experts would not fit."""
        limits = self.config.elastic
        if limits and not limits.min_ranks_per_engine <= target <= limits.max_ranks_per_engine:
            least, most = limits.min_ranks_per_engine, limits.max_ranks_per_engine
            return f"{target} ranks are outside the {least} to {most} that it was started for"
        return None

    async def _quiesce(self, capabilities: ResizeCapabilities, size: int, target: int) -> bool:
        def cancelled() -> bool:
            return self.target != target or not self.serving or is_hung(self)

        seconds = self.config.drain.timeout_seconds
        quiescer = Quiescer(self.tracker, self.queue, seconds, self.scraper)
        if target > size:
            blocking = await quiescer.for_scale_up(capabilities, cancelled)
        else:
            blocking = await quiescer.for_scale_down(capabilities, target, cancelled)
        if cancelled():
            return False
        # Left open, they would hang, end as if whole, or make the engine wait with its gate shut.
        self.cut += sum(request.cancel() for request in blocking)
        return True

    async def _execute(self, checkpoint: Checkpoint) -> None:
        target, began = checkpoint.resize.target, time.monotonic()
        self.checkpoints.write(checkpoint)
        self.resize, self.queue.resizing = checkpoint.resize, True
        outcome: Resize | None = None
        try:
            with self._looking_for_the_commit():
                await self._call(target, checkpoint.deadline)
            # Clients need not wait for our checks. If those fail, the engine is replaced anyway.
            self.resize = Resize(target=target, phase="Verifying")
            self._set_queue()
            await self._verify(target)
        except ResizeRefusedError as error:
            outcome = Resize(target=target, phase="Refused", message=self._redacted(error))
        except EngineError as error:
            may_yet_abort = checkpoint.shrinks and isinstance(error, UnansweredError)
            self.dead = self.lost_worker is not None or not await self._answers()
            outcome = Resize(
                target=target,
                phase="Failed",
                message=self._redacted(error),
                still_serves=not (may_yet_abort or self.dead),
                from_ranks=checkpoint.resize.from_ranks,
            )
        else:
            log.info("resized to %d ranks in %.1f s", target, time.monotonic() - began)
        failed = outcome and outcome.phase == "Failed"
        kept = checkpoint.model_copy(update={"resize": outcome}) if failed else None
        self.checkpoints.write(kept)
        self._end(outcome)

    @contextlib.contextmanager
    def _looking_for_the_commit(self) -> Iterator[None]:
        """A request that has just got in waits for the commit, and no other may come to tell us."""

        async def look() -> None:
            while self.has_balancers and self.queue.is_open:
                await asyncio.sleep(LOOK_SECONDS / 2)
                with contextlib.suppress(httpx.HTTPError):
                    if self.tracker.in_flight:
                        self.on_refused_probe((await self.client.get("/v1/models")).text)

        task = asyncio.create_task(look())
        try:
            yield
        finally:
            task.cancel()

    def _redacted(self, error: EngineError) -> str:
        api_key = self.client.headers.get("Authorization", "").removeprefix("Bearer ")
        return redacted(str(error), api_key)

    def _end(self, outcome: Resize | None) -> None:
        if outcome:
            log.error("%s", outcome.message)
        self.resize = outcome
        self.queue.max_seconds = commit_seconds(self.config)
        self.queue.resizing = False
        self._set_queue()
        self.queue.pin(None)

    def _set_queue(self) -> None:
        if is_hung(self):
            self.queue.close()
        else:
            self.queue.open()

    async def _call(self, target: int, deadline: float) -> None:
        try:
            async with asyncio.timeout(deadline - time.time()) as self._call_timeout:
                while True:
                    with contextlib.suppress(ResizeBusyError):
                        return await self.engine.resize(self.client, target)
                    await asyncio.sleep(LOOK_SECONDS)
        except TimeoutError:
            ending = (
                f"was given up: {self._abandoned}" if self._abandoned else "did not end in time"
            )
            raise UnansweredError(f"the resize to {target} ranks {ending}") from None
        except httpx.HTTPError as error:
            raise UnansweredError(f"the resize to {target} ranks broke off: {error!r}") from error
        finally:
            self._call_timeout = None

    async def _verify(self, target: int) -> None:
        """The engine answers 200 to some sizes without doing anything."""
        deadline = time.monotonic() + VERIFY_SECONDS
        while True:
            await self.reader.read(serving=True, resizing=True)
            if self.placement and self.placement.size == target:
                break
            if time.monotonic() > deadline:
                name = self.reader.runtime.name
                message = f"the engine claims {target} ranks, which {name} does not show"
                raise UnansweredError(message)
            await asyncio.sleep(LOOK_SECONDS)
        # The probe queues behind all that we held back. If the engine is dead, the watchdog tells.
        try:
            await self.health.check()
        except EngineError as error:
            if not (isinstance(error, ProbeTimeoutError) or is_overload(error)):
                raise

    async def _answers(self) -> bool:
        """A failed commit leaves vLLM answering 503 for good, with /health at 200."""
        try:
            await asyncio.wait_for(self.health.check(), VERIFY_SECONDS)
        except EngineError as error:
            return is_overload(error)
        except TimeoutError:
            return False
        return True
