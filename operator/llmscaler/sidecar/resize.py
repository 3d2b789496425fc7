"""Brings an elastic engine to the size that the intent names, one call at a time."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import httpx

from llmscaler.api.sidecar import Placement, Resize
from llmscaler.engines import ray
from llmscaler.engines.base import ElasticEngine, EngineError, ResizeRefusedError
from llmscaler.sidecar.health import EngineHealth, ProbeTimeoutError
from llmscaler.sidecar.traffic import Traffic
from llmscaler.sidecar.valve import Valve
from llmscaler.sidecar.waiting import until

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
VERIFY_SECONDS = 30


@dataclass
class Resizer:
    engine: ElasticEngine
    client: httpx.AsyncClient
    dashboard: httpx.AsyncClient
    health: EngineHealth
    traffic: Traffic
    valve: Valve
    target: Callable[[], int | None]
    gpus_per_rank: int
    empty_seconds: float
    call_seconds: float

    placement: Placement | None = None
    placement_problem: str | None = None
    resize: Resize | None = None
    cut: int = 0
    _last_sure: float = field(default_factory=time.monotonic)

    async def run(self) -> None:
        while True:
            await self._look()
            target = self.target()
            if target and self._may_resize(target):
                await self._resize(target)
            else:
                await asyncio.sleep(LOOK_SECONDS)

    def on_turned_away(self) -> None:
        """The engine serves while it prepares new ranks; this is the first sign of the commit."""
        if self.resize and self.resize.phase == "Calling":
            self.valve.shut()

    async def _look(self) -> None:
        try:
            self.placement = await ray.read_placement(self.dashboard)
        except EngineError as error:
            if self.placement:
                log.warning("%s", error)
            self.placement = None
            if time.monotonic() - self._last_sure > VERIFY_SECONDS:
                self.placement_problem = str(error)
        if self.placement or not self.health.serving:
            self._last_sure, self.placement_problem = time.monotonic(), None
        if self.resize and self.resize.phase == "Refused" and self.resize.target != self.target():
            self.resize = None

    def _may_resize(self, target: int) -> bool:
        return (
            self.resize is None
            and self.health.serving
            and self.placement is not None
            and self.placement.size not in (0, target)
            # vLLM does not refuse a size that it has no GPUs for: it hangs.
            and self.placement.gpus >= target * self.gpus_per_rank
        )

    async def _resize(self, target: int) -> None:
        assert self.placement
        size, began = self.placement.size, time.monotonic()
        log.info("resizing from %d to %d ranks", size, target)
        self.valve.unsteady = True
        try:
            if target > size or await self._empty(target):
                await self._call(target)
                log.info("resized to %d ranks in %.1f s", target, time.monotonic() - began)
            self.resize = None
        except ResizeRefusedError as error:
            self.resize = Resize(target=target, phase="Refused", message=str(error))
        except EngineError as error:
            self.resize = Resize(target=target, phase="Failed", message=str(error))
        finally:
            self.valve.unsteady = False
            self.valve.open()
        if self.resize:
            log.error("%s", self.resize.message)

    async def _empty(self, target: int) -> bool:
        """vLLM aborts the requests on ranks that it removes, and its own drain can wedge it."""
        self.resize = Resize(target=target, phase="Emptying")
        self.valve.shut()
        await until(
            lambda: not self.traffic.in_flight or self.target() != target, self.empty_seconds
        )
        if self.target() != target:
            log.info("the shrink was taken back")
            return False
        self.cut += self.traffic.in_flight
        return True

    async def _call(self, target: int) -> None:
        self.resize = Resize(target=target, phase="Calling")
        try:
            async with asyncio.timeout(self.call_seconds):
                await self.engine.resize(self.client, target)
        except (TimeoutError, httpx.HTTPError) as error:
            raise EngineError(f"the resize to {target} ranks got no answer: {error!r}") from error
        # Clients need not wait for our checks. If those fail, the engine is replaced anyway.
        self.resize = Resize(target=target, phase="Verifying")
        self.valve.open()
        await self._verify(target)

    async def _verify(self, target: int) -> None:
        """The engine answers 200 to some sizes without doing anything."""
        deadline = time.monotonic() + VERIFY_SECONDS
        await self._look()
        while not self.placement or self.placement.size != target:
            if time.monotonic() > deadline:
                raise EngineError(f"the engine claims {target} ranks, but Ray does not show them")
            await asyncio.sleep(LOOK_SECONDS)
            await self._look()
        # The probe queues behind all that we held back. If the engine is dead, the watchdog tells.
        with contextlib.suppress(ProbeTimeoutError):
            await self.health.check()
