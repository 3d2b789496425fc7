"""A whole sidecar among clients that never finish their requests."""

import asyncio
import itertools
import resource
from pathlib import Path

import pytest
import yaml

from llmscaler.sidecar import control
from llmscaler.sidecar.health import watchdog
from llmscaler.sidecar.http import downstream
from llmscaler.sidecar.http.limits import CONTROL_LIMITS, PROXY_LIMITS, Limits
from tests.sidecar.proxy.wire import request
from tests.sidecar.rig import eventually

MIB = 2**20
UPLOADS = [request("/v1/embeddings", body=b"x" * size)[:500] for size in (1000, MIB)]


@pytest.fixture
async def send():
    writers = []

    async def send(sidecar, data, port=8000):
        reader, writer = await asyncio.open_connection(sidecar.ip, port)
        writers.append(writer)
        writer.write(data)
        await writer.drain()
        return reader

    yield send
    for writer in writers:
        writer.transport.abort()


@pytest.fixture
def _many_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before[1], before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_the_budgets_leave_room_in_the_charts_memory_limit():
    values = yaml.safe_load(
        (Path(__file__).parents[2] / "charts/llmscaler/values.yaml").read_text()
    )
    limit = int(values["sidecar"]["resources"]["limits"]["memory"].removesuffix("Mi")) * MIB
    budgets = sum(each.memory_bytes + each.reserve_bytes for each in (PROXY_LIMITS, CONTROL_LIMITS))
    at_rest, for_the_kernel = 55 * MIB, limit // 4
    assert at_rest + budgets + for_the_kernel <= limit


async def test_a_flood_of_the_control_port_keeps_nobody_out(start_sidecar, send, monkeypatch):
    monkeypatch.setattr(control, "CONTROL_LIMITS", Limits(32, MIB))
    sidecar = await start_sidecar()
    watch, stream = await sidecar.watch(), await sidecar.open_stream()
    await sidecar.intend(draining=True)
    hook = asyncio.create_task(sidecar.pre_stop())
    await sidecar.reaches(lambda state: state.terminating)
    for data in (b"", b"GET /ready HTTP/1.1\r\nX: " + b"x" * 100_000):
        first = await send(sidecar, data, 8100)
        for _ in range(100):
            await send(sidecar, data, 8100)
        assert b" 503 " in await asyncio.wait_for(first.readline(), 5)
        await sidecar.intend(draining=True)
    sidecar.engine.finish.set()
    assert (await stream.read(), await hook) == (b"last\n", 200)
    while b'"drained":true' not in (line := await watch.content.readline()):
        assert line


async def test_unfinished_uploads_do_not_hold_a_drain(sidecar, send, monkeypatch):
    monkeypatch.setattr(downstream, "BODY_SECONDS", 1)
    for data in UPLOADS:
        await send(sidecar, data)
    await sidecar.reaches(lambda state: state.load.requests == 2)
    await sidecar.intend(draining=True)
    assert (await sidecar.reaches(lambda state: state.drained)).cut == 0


@pytest.mark.parametrize("probe", ["generate", "http"])
async def test_unfinished_uploads_do_not_make_an_engine_look_dead(
    start_sidecar, send, monkeypatch, probe
):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.05)
    sidecar = await start_sidecar(health={"probe": probe})
    sidecar.engine.tokens = itertools.repeat(7)
    await send(sidecar, UPLOADS[1])
    await sidecar.reaches(lambda state: state.load.in_flight and state.load.kv_cache is None)
    sidecar.engine.paths.clear()
    path = "/health" if probe == "http" else "/v1/completions"
    await eventually(lambda: sidecar.engine.paths.count(path) >= 5)
    state = await sidecar.state()
    assert (state.unresponsive, state.dead) == (False, False)


@pytest.mark.usefixtures("_many_descriptors")
async def test_the_activators_queue_holds_all_that_it_promises(start_sidecar, send):
    activator = await start_sidecar(served_model="m")
    small = request("/v1/embeddings", "Authorization: Bearer " + "x" * 800, body=b"x" * 65_535)
    readers = [await send(activator, request("/v1/embeddings", body=b"x" * 64 * MIB))]
    readers += [await send(activator, small) for _ in range(2047)]
    await activator.reaches(lambda state: state.load.queued == 2048)
    status, body, _ = await activator.echo()
    assert (status, b"too many requests are waiting" in body) == (503, True)
    assert (await activator.state()).load.queued == 2048
