"""A whole sidecar resizing a stand-in for Dynamo's vLLM worker, as its releases behave."""

import asyncio
import json
import os
from contextlib import AsyncExitStack

import httpx
import pytest
from aiohttp import web

from llmscaler.engines import ELASTIC_ENGINES
from llmscaler.engines.base import EngineError, ResizeBusyError, ResizeRefusedError
from llmscaler.engines.dynamo import WORKER_PORT
from llmscaler.sidecar.health import probe
from tests.sidecar.rig import Engine, eventually

DYNAMO = ELASTIC_ENGINES["dynamo"]
SCALE, CAPACITY = "/engine/control/scale_elastic_ep", "/engine/control/ep_capacity"
ROUTES = {
    "1.0": (),
    "1.2": ("/engine/scale_elastic_ep",),
    "1.3": (SCALE,),
    "1.6": (SCALE, CAPACITY),
}
NOT_ENABLED = "elastic EP scaling is not enabled on this worker; it requires enable_elastic_ep=true"
BUSY = "A scale_elastic_ep operation is already in progress; rejecting concurrent request"


class Worker:
    """It shares its size and its open requests with the rig's engine, which is its frontend."""

    def __init__(self, engine, release="1.6"):
        self.engine, self.routes = engine, ROUTES[release]
        self.errors, self.capacity, self.exits, self.lies = [], {}, False, False
        self.done = asyncio.Event()
        self.done.set()

    async def start(self, stack, ip):
        runner = web.ServerRunner(web.Server(self.handle), shutdown_timeout=0.01)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, ip, WORKER_PORT).start()

    async def handle(self, request):
        if request.path == "/metrics":
            return web.Response(text='vllm:kv_cache_usage_perc{engine="0"} 0.75\n')
        if request.path not in self.routes:
            return web.json_response({"error": "Route not found"}, status=404)
        answer = self.tell_capacity() if request.path == CAPACITY else await self.scale(request)
        return web.Response(text=json.dumps(answer))

    def tell_capacity(self):
        size, gpus = self.engine.size, self.engine.gpus
        return {
            "status": "ok",
            "data_parallel_size": size,
            "tensor_parallel_size": 1,
            "used_gpus": float(size),
            "nodes": [{"available_gpus": float(node >= size)} for node in range(gpus)],
        } | self.capacity

    async def scale(self, request):
        if (size := (await request.json()).get("new_data_parallel_size")) is None:
            return {"status": "error", "message": "Missing required field: new_data_parallel_size"}
        self.engine.resizes.append((size, self.engine.open))
        if self.errors:
            return {"status": "error", "message": self.errors.pop()}
        if self.exits:
            request.transport.abort()
            return None
        await self.done.wait()
        if not self.lies:
            self.engine.size = size
        return {"status": "ok", "new_data_parallel_size": size}


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def start(start_sidecar, stack, monkeypatch):
    monkeypatch.setattr(probe, "PROBE_RETRY_SECONDS", 0.05)

    async def start(release="1.6"):
        sidecar = await start_sidecar(
            works=False,
            engine="dynamo",
            gpus_per_elastic_rank=1,
            elastic={"min_ranks_per_engine": 2, "max_ranks_per_engine": 3},
        )
        worker = Worker(sidecar.engine, release)
        await worker.start(stack, sidecar.ip)
        sidecar.engine.works = True
        sidecar.session.headers["Authorization"] = "Bearer key"
        await sidecar.reaches(lambda state: state.serving and state.placement)
        return sidecar, worker

    return start


async def resized(sidecar, size):
    await sidecar.reaches(lambda state: state.resize is None and state.placement.size == size)


async def ending(sidecar):
    return (await sidecar.reaches(lambda state: state.resize and not state.resize.running)).resize


@pytest.mark.parametrize("release", ["1.2", "1.3", "1.6"])
async def test_it_grows_and_shrinks_by_either_route(start, release):
    sidecar, _ = await start(release)
    for size in (3, 2):
        await sidecar.intend(ranks=size)
        await resized(sidecar, size)
    assert sidecar.engine.resizes == [(3, 0), (2, 0)]


async def test_no_request_is_open_or_let_in_while_it_grows(start):
    sidecar, worker = await start()
    worker.done.clear()
    stream = await sidecar.open_stream()
    await sidecar.intend(ranks=3)
    await sidecar.reaches(lambda state: state.resize)
    sidecar.engine.finish.set()
    assert await stream.read() == b"last\n"
    await eventually(lambda: sidecar.engine.resizes)
    held = asyncio.create_task(sidecar.echo())
    await sidecar.reaches(lambda state: state.load.queued == 1)
    worker.done.set()
    assert ((await held)[0], sidecar.engine.resizes) == (200, [(3, 0)])


async def test_a_refusal_with_status_200_leaves_it_serving(start):
    sidecar, worker = await start()
    worker.errors = [NOT_ENABLED]
    await sidecar.intend(ranks=3)
    resize = await ending(sidecar)
    assert (resize.phase, NOT_ENABLED in resize.message) == ("Refused", True)
    assert (await sidecar.echo())[0] == 200


async def test_an_earlier_resize_is_waited_out(start):
    sidecar, worker = await start()
    worker.errors = [BUSY]
    await sidecar.intend(ranks=3)
    await resized(sidecar, 3)
    assert len(sidecar.engine.resizes) == 2


async def test_a_dropped_connection_is_a_failure(start):
    sidecar, worker = await start()
    worker.exits = True
    await sidecar.intend(ranks=3)
    assert (await ending(sidecar)).phase == "Failed"


@pytest.mark.parametrize(
    ("release", "size", "words"), [("1.0", 3, "no scale route"), ("1.6", 4, "4"), ("1.6", 1, "1")]
)
async def test_what_it_cannot_do_is_never_asked_of_it(start, release, size, words):
    sidecar, _ = await start(release)
    await sidecar.intend(ranks=size)
    resize = await ending(sidecar)
    assert (resize.phase, words in resize.message) == ("Refused", True)
    assert sidecar.engine.resizes == []


async def test_the_gauges_are_the_workers(start):
    sidecar, _ = await start()
    state = await sidecar.reaches(lambda state: state.load.kv_cache)
    assert state.load.kv_cache == 0.75


SCATTERED = {"tensor_parallel_size": 2, "used_gpus": 4.0}


@pytest.mark.parametrize(
    ("changes", "error", "words", "calls"),
    [
        ({"capacity": {"nodes": []}}, ResizeRefusedError, "GPUs for 2 ranks, not for 3", 0),
        ({"capacity": SCATTERED}, ResizeRefusedError, "GPUs for 2 ranks, not for 3", 0),
        ({"capacity": {"nodes": [], "used_gpus": 3.0}}, ResizeBusyError, "earlier resize", 0),
        ({"capacity": {"status": "error", "nodes": None}}, ResizeBusyError, "cannot tell", 0),
        ({"lies": True}, EngineError, "claims 3 ranks, but has 2", 1),
        # Before 1.6, from a resize that broke half way.
        ({"errors": ["NCCL error"]}, EngineError, "NCCL error", 1),
    ],
)
async def test_its_own_figures_are_checked_before_and_after(stack, changes, error, words, calls):
    ip, worker = f"127.82.{os.getpid() // 250 % 250}.{os.getpid() % 250 + 1}", Worker(Engine())
    vars(worker).update(changes)
    await worker.start(stack, ip)
    async with httpx.AsyncClient(base_url=f"http://{ip}:8200", trust_env=False) as client:
        with pytest.raises(EngineError, match=words) as raised:
            await DYNAMO.resize(client, 3)
    assert (raised.type, len(worker.engine.resizes)) == (error, calls)
