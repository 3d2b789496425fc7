"""Elastic expert parallelism: new ranks are prepared, then a commit runs behind a gate."""

import asyncio
import logging
import math
import os
from pathlib import Path

from aiohttp import web

from e2e.sim.engine.core import Engine, Rank
from e2e.sim.engine.metrics import Metrics
from e2e.sim.engine.placement import RayPlacement
from e2e.sim.engine.profile import Profile
from e2e.sim.engine.wire import ApiError, json_reply, read_json
from e2e.sim.rank import RankSpec

EXPERTS = 64
DRAIN_SETTING = "VLLM_ELASTIC_EP_DRAIN_REQUESTS"
# Holds the fault of the next resize: `hang`, `timeout` (408) or `commit`. Unlike a variable, it is
# not passed on to a replacement.
FAULT_FILE = Path(os.environ.get("SIM_FAULT_FILE", "/tmp/resize-fault"))

log = logging.getLogger("vllm")


class Resizer:
    def __init__(self, engine: Engine, profile: Profile) -> None:
        self.gate_shut = self.is_retired = False
        self._engine = engine
        self._profile = profile
        self._lock = asyncio.Lock()
        self._prepared: tuple[int, list[Rank]] | None = None
        self._has_failed_to_grow = False
        self._resizes: set[asyncio.Task[None]] = set()

    async def join(self) -> None:
        """Once loaded, wait for the ranks that other servers run."""

    async def is_scaling(self, request: web.Request) -> web.Response:
        status: dict[str, object] = {"is_scaling_elastic_ep": self.gate_shut}
        if self._profile.reports_scaling_phase:
            status["phase"] = "committing" if self.gate_shut else "idle"
            status |= dict.fromkeys(("epoch", "error", "requested_data_parallel_size"))
        return json_reply(status)

    async def scale(self, request: web.Request) -> web.Response:
        size, drain_timeout = _read_scale_request(await read_json(request))
        log.info("[Elastic EP] asked for %d, with %d calls open", size, len(self._resizes))
        resize = asyncio.create_task(self._resize(size, drain_timeout))
        self._resizes.add(resize)
        resize.add_done_callback(self._resizes.discard)
        try:
            await asyncio.shield(resize)  # it goes on if the caller leaves
        except TimeoutError:
            message = f"Scale failed due to request drain timeout after {drain_timeout} seconds"
            raise ApiError(408, message) from None
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        except (RuntimeError, ConnectionError) as error:
            log.error("Scale failed: %s", error)
            raise ApiError(500, "Scale failed") from None
        return json_reply({"message": f"Scaled to {size} data parallel engines"})

    async def _resize(self, size: int, drain_timeout: int) -> None:
        async with self._lock:
            if size == len(self._engine.ranks):
                return
            fault = _planted_fault()
            if self._profile.prepares_apart:
                await self._prepare_then_commit(size, drain_timeout, fault)
            else:
                await self._all_behind_the_gate(size, drain_timeout, fault)
            log.info("[Elastic EP] data parallel size is now %d", size)

    async def _prepare_then_commit(self, size: int, drain_timeout: int, fault: str | None) -> None:
        self._prepared = self._prepared or (size, await self._prepare(size, fault))
        prepared_size, joining = self._prepared
        if prepared_size != size:
            raise RuntimeError("Elastic EP scaling is already prepared")
        self.gate_shut = True
        await self._drain(drain_timeout, fault)
        await self._commit(size, joining, fault)
        self._prepared = None
        self.gate_shut = False

    async def _all_behind_the_gate(self, size: int, drain_timeout: int, fault: str | None) -> None:
        self.gate_shut = True
        try:
            await self._drain(drain_timeout, fault)
            await self._commit(size, await self._prepare(size, fault), fault)
        finally:
            self.gate_shut = False

    async def _prepare(self, size: int, fault: str | None) -> list[Rank]:
        engine, flags = self._engine, self._engine.flags
        if not isinstance(engine.placement, RayPlacement) or flags.data_parallel_size == 1:
            raise RuntimeError("a resize needs the ray DP backend and a launch size of 2 or more")
        self._check_bounds(size)
        if fault == "hang":
            await asyncio.Future()
        if self._has_failed_to_grow:
            raise RuntimeError("the ranks are still in an earlier reconfiguration")
        specs = engine.expect_ranks(size)
        return await self._grow(engine.placement, specs) if specs else []

    async def _grow(self, placement: RayPlacement, specs: list[RankSpec]) -> list[Rank]:
        engine, seconds = self._engine, self._engine.settings.join_timeout_seconds

        def give_up_the_transfer() -> None:
            log.error("the weights did not reach the new ranks, so the others exit")
            for rank in engine.ranks:
                placement.kill_worker(rank.number)

        self._has_failed_to_grow = True
        if not await placement.grow(specs):
            await asyncio.sleep(seconds)
            raise RuntimeError("wait timeout on the keys of the new ranks")
        timer = asyncio.get_running_loop().call_later(seconds, give_up_the_transfer)
        try:
            joining = await engine.await_loaded(specs)
        except RuntimeError:
            # A transfer that does not notice its peer's death runs into the timer.
            if engine.settings.transfer_breaks:
                give_up_the_transfer()
            raise
        timer.cancel()
        self._has_failed_to_grow = False
        return joining

    def _check_bounds(self, size: int) -> None:
        flags = self._engine.flags
        refusal = f"Cannot scale to data_parallel_size {size}"
        if size > flags.elastic_ep_max_dp_size:
            raise ValueError(
                f"{refusal}; --elastic-ep-max-dp-size is {flags.elastic_ep_max_dp_size}."
            )
        expert_slots = EXPERTS + flags.eplb_config.get("num_redundant_experts", 0)
        if size < (floor := math.ceil(flags.data_parallel_size * EXPERTS / expert_slots)):
            if self._profile.checks_bounds:
                raise ValueError(f"{refusal}, minimum is {floor}")
            self._engine.die()
            raise RuntimeError("the experts do not fit")

    async def _drain(self, seconds: int, fault: str | None) -> None:
        try:
            if fault == "timeout":
                raise TimeoutError
            if self._profile.always_drains or os.environ.get(DRAIN_SETTING) == "1":
                await asyncio.wait_for(self._engine.until_idle(), seconds)
        except TimeoutError:
            self.gate_shut = False  # and the plan stays prepared
            raise

    async def _commit(self, size: int, joining: list[Rank], fault: str | None) -> None:
        engine = self._engine
        log.info("[Elastic EP] committing %d", size)
        if joining:
            engine.metrics = Metrics(engine.flags.served_model_name[0], size)
        staying, leaving = engine.ranks[:size], engine.ranks[size:]
        engine.ranks = staying
        for rank in leaving:
            if self._profile.prepares_apart:
                engine.abort_requests(rank)
            else:
                rank.link.send(pause="keep")  # and its requests are never answered
        await self._pause(staying)
        await asyncio.sleep(engine.settings.commit_seconds)
        if engine.settings.fail_commit or fault == "commit" or engine.dead.is_set():
            raise RuntimeError("the ranks did not switch to the new group")
        for rank in leaving:
            engine.remove_rank(rank.number)
        engine.ranks = staying + joining
        for rank in staying:
            rank.link.send(pause=None)

    async def _pause(self, ranks: list[Rank]) -> None:
        finish_first = (
            self._profile.uses_v2_runner(os.environ.get("VLLM_USE_V2_MODEL_RUNNER"))
            and self._engine.flags.all2all_backend not in self._profile.backends_that_keep_requests
        )
        for rank in ranks:
            rank.paused.clear()
            rank.link.send(pause="wait" if finish_first else "keep")
        for rank in ranks:
            await rank.paused.wait()


def _planted_fault() -> str | None:
    return FAULT_FILE.read_text().strip() if FAULT_FILE.exists() else None


def _read_scale_request(body: object) -> tuple[int, int]:
    if not isinstance(body, dict):
        message = f"'{type(body).__name__}' object has no attribute 'get'"
        raise ApiError(500, message, "InternalServerError")
    size, drain_timeout = body.get("new_data_parallel_size"), body.get("drain_timeout", 120)
    if size is None:
        raise ApiError(400, "new_data_parallel_size is required")
    for name, value in (("new_data_parallel_size", size), ("drain_timeout", drain_timeout)):
        if not isinstance(value, int) or value <= 0:
            raise ApiError(400, f"{name} must be a positive integer")
    return size, drain_timeout
