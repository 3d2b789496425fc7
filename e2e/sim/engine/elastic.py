"""Elastic expert parallelism: prepare while serving, then commit behind a gate."""

import asyncio
import logging
import math
import os

from aiohttp import web

from e2e.sim.engine.core import Engine, Rank
from e2e.sim.engine.metrics import Metrics
from e2e.sim.engine.placement import RayPlacement
from e2e.sim.engine.profile import Profile
from e2e.sim.engine.wire import ApiError, json_reply, read_json

EXPERTS = 64

log = logging.getLogger("vllm")


class Resizer:
    def __init__(self, engine: Engine, profile: Profile) -> None:
        self.gate_shut = False
        self._engine = engine
        self._profile = profile
        self._lock = asyncio.Lock()
        self._prepared: tuple[int, list[Rank]] | None = None
        self._resizes: set[asyncio.Task[None]] = set()

    async def is_scaling(self, request: web.Request) -> web.Response:
        status: dict[str, object] = {"is_scaling_elastic_ep": self.gate_shut}
        if self._profile.reports_scaling_phase:
            status["phase"] = "committing" if self.gate_shut else "idle"
            status |= dict.fromkeys(("epoch", "error", "requested_data_parallel_size"))
        return json_reply(status)

    async def scale(self, request: web.Request) -> web.Response:
        size, drain_timeout = _read_scale_request(await read_json(request))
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
        engine = self._engine
        async with self._lock:
            if size == len(engine.ranks):
                return
            self._prepared = self._prepared or (size, await self._prepare(size))
            prepared_size, joining = self._prepared
            if prepared_size != size:
                raise RuntimeError("Elastic EP scaling is already prepared")
            if joining:
                engine.metrics = Metrics(engine.flags.served_model_name[0], size)
            self.gate_shut = True
            if os.environ.get("VLLM_ELASTIC_EP_DRAIN_REQUESTS") == "1":
                await self._drain(drain_timeout)
            await self._commit(size, joining)
            self._prepared = None
            self.gate_shut = False
            log.info("[Elastic EP] data parallel size is now %d", size)

    async def _prepare(self, size: int) -> list[Rank]:
        engine, flags = self._engine, self._engine.flags
        if not isinstance(engine.placement, RayPlacement) or flags.data_parallel_size == 1:
            raise RuntimeError("a resize needs the ray DP backend and a launch size of 2 or more")
        refusal = f"Cannot scale to data_parallel_size {size}"
        if size > flags.elastic_ep_max_dp_size:
            raise ValueError(
                f"{refusal}; --elastic-ep-max-dp-size is {flags.elastic_ep_max_dp_size}."
            )
        expert_slots = EXPERTS + flags.eplb_config.get("num_redundant_experts", 0)
        if size < (floor := math.ceil(flags.data_parallel_size * EXPERTS / expert_slots)):
            raise ValueError(f"{refusal}, minimum is {floor}")
        if specs := engine.expect_ranks(size):
            await engine.placement.grow(specs)
        return await engine.await_loaded(specs)

    async def _drain(self, seconds: int) -> None:
        try:
            await asyncio.wait_for(self._engine.until_idle(), seconds)
        except TimeoutError:
            self.gate_shut = False  # and the plan stays prepared
            raise

    async def _commit(self, size: int, joining: list[Rank]) -> None:
        engine = self._engine
        staying, leaving = engine.ranks[:size], engine.ranks[size:]
        engine.ranks = staying
        for rank in leaving:
            engine.abort_requests(rank)
        await self._pause(staying)
        await asyncio.sleep(engine.settings.commit_seconds)
        if engine.settings.fail_commit or engine.dead.is_set():
            self.gate_shut = not self._profile.gate_reopens_after_failed_commit
            raise RuntimeError("the ranks did not switch to the new group")
        for rank in leaving:
            engine.remove_rank(rank.number)
        engine.ranks = staying + joining
        for rank in staying:
            rank.link.send(pause=None)

    async def _pause(self, ranks: list[Rank]) -> None:
        is_v2_runner = os.environ.get("VLLM_USE_V2_MODEL_RUNNER") != "0"
        finish_first = (
            self._profile.survivors_finish_first
            and is_v2_runner
            and self._engine.flags.all2all_backend != "nixl_ep"
        )
        for rank in ranks:
            rank.paused.clear()
            rank.link.send(pause="wait" if finish_first else "keep")
        for rank in ranks:
            await rank.paused.wait()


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
