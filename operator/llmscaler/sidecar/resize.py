"""Brings an elastic engine to the size that the intent names, one call at a time."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import httpx

from llmscaler.api.redaction import redacted
from llmscaler.api.sidecar import Resize, SidecarConfig
from llmscaler.api.spec import LiveSettings
from llmscaler.engines.base import (
    JOIN_TIMEOUT_SECONDS,
    ElasticEngine,
    EngineError,
    Manner,
    ResizeBusyError,
    ResizeRefusedError,
)
from llmscaler.sidecar.emptying import Emptying
from llmscaler.sidecar.health import EngineHealth, ProbeTimeoutError, is_overload
from llmscaler.sidecar.journal import Entry, Journal
from llmscaler.sidecar.placement import PlacementReader
from llmscaler.sidecar.traffic import Traffic
from llmscaler.sidecar.valve import Valve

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
    placement: PlacementReader
    journal: Journal
    health: EngineHealth
    traffic: Traffic
    valve: Valve
    target: Callable[[], int | None]
    engine_is_idle: Callable[[], bool]

    resize: Resize | None = None
    cut: int = 0
    # It failed a resize and then a probe, so what is in it will not come out.
    dead: bool = False
    lost_worker: str | None = None
    _call_timeout: asyncio.Timeout | None = None
    # Why the call was given up before its deadline.
    _abandoned: str | None = None

    def __post_init__(self) -> None:
        # Before the first request is taken, and before the first state is told.
        self._unfinished = self.journal.read()
        if entry := self._unfinished:
            self.resize = entry.resize
            if self.wedged or (entry.resize.running and entry.paused):
                self.valve.shut()

    @property
    def wedged(self) -> bool:
        """It must get no more requests. They wait for another engine."""
        resize = self.resize
        failed = resize is not None and resize.phase == "Failed" and not resize.still_serves
        return failed or self.lost_worker is not None

    async def run(self) -> None:
        if (entry := self._unfinished) and entry.resize.running:
            # No route tells whether a call still runs, but the same target is safe to repeat.
            log.info("resuming the resize to %d ranks", entry.resize.target)
            await self._carry_out(entry)
        while True:
            await self.placement.look(serving=self.health.serving)
            target = self.target()
            if self.resize and self.resize.phase == "Refused" and self.resize.target != target:
                self.resize = None
            if target and self._is_due(target):
                await self._begin(target)
            else:
                await asyncio.sleep(LOOK_SECONDS)

    def use(self, settings: LiveSettings) -> None:
        """A call that has been made keeps its deadline."""
        before, self.config = commit_seconds(self.config), self.config.updated(settings)
        self.valve.max_seconds += commit_seconds(self.config) - before

    def on_turned_away(self) -> None:
        """The engine serves while it prepares; this is the first sign of the commit."""
        if (timeout := self._call_timeout) and self.valve.is_open:
            self.valve.shut()
            limit = asyncio.get_running_loop().time() + commit_seconds(self.config)
            if (deadline := timeout.when()) and not timeout.expired():
                timeout.reschedule(min(deadline, limit))

    def on_dead_ranks(self, fates: Mapping[int, str]) -> None:
        if self.lost_worker and not self.health.port_is_open:
            # The kubelet restarts it, with a new Ray cluster.
            self.lost_worker = None
            self._set_valve()
        # The ranks that a shrink removes are meant to die.
        resize = self.resize if self.resize and self.resize.phase in ("Calling", "Failed") else None
        rank = min((n for n in fates if not resize or n < resize.target), default=None)
        if rank is None or self.lost_worker:
            return
        if not (resize and resize.from_ranks and rank >= resize.from_ranks):
            log.error("%s", fates[rank])
            self.lost_worker = fates[rank]
            self.valve.shut()
            # Every step is one that all ranks take together, so none of these will ever end.
            self.cut += sum(request.cancel() for request in self.traffic.ranks_of)
        else:
            self._stop_serving_in_time()
        # The call would wait for that rank until vLLM's own time runs out.
        if (timeout := self._call_timeout) and not timeout.expired():
            self._abandoned = fates[rank] + self._likely_cause()
            timeout.reschedule(asyncio.get_running_loop().time())

    def _seconds_of_growth(self, entry: Entry) -> float:
        return time.time() - entry.deadline + self.config.health.startup_timeout_seconds

    def _likely_cause(self) -> str:
        entry = self.journal.read()
        if not entry or entry.shrinks or self._seconds_of_growth(entry) < JOIN_TIMEOUT_SECONDS:
            return ""
        return f", as happens when a new rank takes over {JOIN_TIMEOUT_SECONDS} s to join"

    def _stop_serving_in_time(self) -> None:
        """The ranks that serve still wait for the one that died, and exit when that times out."""
        entry = self.journal.read()
        if not (entry and entry.resize.still_serves):
            return
        if self._seconds_of_growth(entry) >= JOIN_TIMEOUT_SECONDS - FINISH_SECONDS:
            self.resize = entry.resize.model_copy(update={"still_serves": False})
            self.journal.write(entry.model_copy(update={"resize": self.resize}))
            self._set_valve()

    def _is_due(self, target: int) -> bool:
        placement, can_resize = self.placement.latest, self.health.serving and not self.lost_worker
        if self.resize or not can_resize or not placement or placement.size in (0, target):
            return False
        # vLLM does not refuse a size that it has no free GPUs for: it hangs.
        has_gpus = placement.gpus >= target * (self.config.gpus_per_elastic_rank or 1)
        return target < placement.size or (has_gpus and not placement.lingering_ips)

    async def _begin(self, target: int) -> None:
        assert self.placement.latest
        size = self.placement.latest.size
        self.resize = Resize(target=target, phase="Emptying")
        manner = await self._manner()
        if refusal := self._out_of_bounds(target) or manner.refusal:
            log.error("%s", refusal)
            self.resize = Resize(target=target, phase="Refused", message=refusal)
            return
        log.info("resizing from %d to %d ranks", size, target)
        self.valve.unsteady = True
        if target > size and not manner.serves_while_preparing:
            self.valve.max_seconds += self.config.health.startup_timeout_seconds
        if await self._make_way(manner, size, target):
            shrinks = target < size
            # A shrink loads nothing, so all of its call is commit.
            seconds: float = self.config.health.startup_timeout_seconds
            seconds = min(seconds, commit_seconds(self.config)) if shrinks else seconds
            entry = Entry(
                resize=Resize(target=target, phase="Calling", from_ranks=size),
                shrinks=shrinks,
                paused=shrinks or not self.valve.is_open,
                deadline=time.time() + seconds,
            )
            await self._carry_out(entry)
        else:
            log.info("the resize was taken back")
            self._end(None)

    async def _manner(self) -> Manner:
        try:
            return await self.engine.manner(self.client, self.config.resize_settings or {})
        except (httpx.HTTPError, EngineError) as error:
            log.warning("cannot tell the engine's release, so it is emptied first: %r", error)
            return Manner()

    def _out_of_bounds(self, target: int) -> str | None:
        """Some releases exit on such a size. Below its launch size, experts would not fit."""
        limits = self.config.elastic
        if limits and not limits.min_ranks_per_engine <= target <= limits.max_ranks_per_engine:
            least, most = limits.min_ranks_per_engine, limits.max_ranks_per_engine
            return f"{target} ranks are outside the {least} to {most} that it was started for"
        return None

    async def _make_way(self, manner: Manner, size: int, target: int) -> bool:
        def taken_back() -> bool:
            return self.target() != target or not self.health.serving or self.wedged

        seconds = self.config.drain.timeout_seconds
        emptying = Emptying(self.traffic, self.valve, seconds, self.engine_is_idle)
        if target > size:
            in_the_way = await emptying.for_growth(manner, taken_back)
        else:
            in_the_way = await emptying.for_shrink(manner, target, taken_back)
        if taken_back():
            return False
        # Left open, they would hang, end as if whole, or make the engine wait with its gate shut.
        self.cut += sum(request.cancel() for request in in_the_way)
        return True

    async def _carry_out(self, entry: Entry) -> None:
        target, began = entry.resize.target, time.monotonic()
        self.journal.write(entry)
        self.resize, self.valve.unsteady = entry.resize, True
        outcome: Resize | None = None
        try:
            await self._call(target, entry.deadline)
            # Clients need not wait for our checks. If those fail, the engine is replaced anyway.
            self.resize = Resize(target=target, phase="Verifying")
            self._set_valve()
            await self._verify(target)
        except ResizeRefusedError as error:
            outcome = Resize(target=target, phase="Refused", message=self._told(error))
        except EngineError as error:
            may_yet_abort = entry.shrinks and isinstance(error, UnansweredError)
            self.dead = self.lost_worker is not None or not await self._answers()
            outcome = Resize(
                target=target,
                phase="Failed",
                message=self._told(error),
                still_serves=not (may_yet_abort or self.dead),
                from_ranks=entry.resize.from_ranks,
            )
        else:
            log.info("resized to %d ranks in %.1f s", target, time.monotonic() - began)
        failed = outcome and outcome.phase == "Failed"
        self.journal.write(entry.model_copy(update={"resize": outcome}) if failed else None)
        self._end(outcome)

    def _told(self, error: EngineError) -> str:
        api_key = self.client.headers.get("Authorization", "").removeprefix("Bearer ")
        return redacted(str(error), api_key)

    def _end(self, outcome: Resize | None) -> None:
        if outcome:
            log.error("%s", outcome.message)
        self.resize = outcome
        self.valve.max_seconds = commit_seconds(self.config)
        self.valve.unsteady = False
        self._set_valve()
        self.valve.narrow(None)

    def _set_valve(self) -> None:
        if self.wedged:
            self.valve.shut()
        else:
            self.valve.open()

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
            await self.placement.look(serving=True, resizing=True)
            if self.placement.latest and self.placement.latest.size == target:
                break
            if time.monotonic() > deadline:
                raise UnansweredError(f"the engine claims {target} ranks, which Ray does not show")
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
