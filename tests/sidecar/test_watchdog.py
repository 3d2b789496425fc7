"""The watchdog, with its second shortened."""

import asyncio
from contextlib import closing
from itertools import count, repeat

import pytest

from llmscaler.sidecar import gauges, watchdog
from tests.sidecar.rig import eventually

TICK = 0.05
# Twice as long as an engine with a short prompt is given.
LONG_ENOUGH = 2 * watchdog.UNRESPONSIVE_AFTER * TICK


@pytest.fixture(autouse=True)
def _quick_ticks(monkeypatch):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", TICK)
    monkeypatch.setattr(gauges, "INTERVAL_SECONDS", TICK)


async def test_an_idle_engine_is_probed_and_a_probe_is_no_demand(sidecar):
    before = (await sidecar.state()).load.last_active
    await asyncio.sleep(LONG_ENOUGH)
    await eventually(lambda: sidecar.engine.paths.count("/v1/completions") > 1)
    state = await sidecar.state()
    assert (state.unresponsive, state.load.last_active) == (False, before)


async def test_a_frozen_engine_is_reported_but_stays_ready_and_may_recover(sidecar):
    sidecar.engine.thawed.clear()
    assert (await sidecar.reaches(lambda state: state.unresponsive)).stalled_since
    assert await sidecar.ready()
    sidecar.engine.thawed.set()
    await sidecar.reaches(lambda state: not state.unresponsive and not state.stalled_since)


async def test_completions_that_fail_are_no_sign_of_life(sidecar):
    sidecar.engine.works = False
    await sidecar.reaches(lambda state: state.unresponsive)


async def test_the_drain_of_a_frozen_engine_does_not_wait_for_its_requests(sidecar):
    sidecar.engine.tokens = repeat(7)
    await sidecar.open_stream()
    sidecar.engine.thawed.clear()
    await sidecar.intend(draining=True)
    assert (await sidecar.reaches(lambda state: state.drained)).cut == 1


async def test_a_long_prompt_earns_time(sidecar):
    sidecar.engine.tokens = repeat(7)
    await sidecar.open_stream(prompt="x" * 500_000)
    sidecar.engine.thawed.clear()
    await asyncio.sleep(LONG_ENOUGH)
    assert not (await sidecar.reaches(lambda state: state.stalled_since)).unresponsive


async def test_a_long_prompt_earns_time_also_if_its_length_is_not_announced(sidecar):
    async def prompt():
        yield b"x" * 500_000

    sidecar.engine.tokens = repeat(7)
    async with sidecar.session.post(f"{sidecar.url}/v1/chat/completions", data=prompt()):
        sidecar.engine.thawed.clear()
        await asyncio.sleep(LONG_ENOUGH)
        assert not (await sidecar.reaches(lambda state: state.stalled_since)).unresponsive


@pytest.mark.parametrize("stalls_in", ["sending", "reading"])
async def test_a_client_that_stalls_is_not_held_against_the_engine(
    start_sidecar, monkeypatch, stalls_in
):
    monkeypatch.setattr(watchdog, "MAX_PROMPT_TICKS", 0)
    sidecar, size = await start_sidecar(health={"probe": "http"}), 20 << 20
    sidecar.engine.tokens = repeat(7)
    _, writer = await asyncio.open_connection(sidecar.ip, 8000)
    with closing(writer):
        writer.write(b"POST /v1/embeddings HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % size)
        writer.write(bytes(size if stalls_in == "reading" else size // 2))
        await writer.drain()
        await asyncio.sleep(LONG_ENOUGH)
        state = await sidecar.state()
    assert (state.load.in_flight, state.unresponsive) == (1, False)


async def test_an_engine_too_busy_for_the_probe_is_alive_while_its_counters_move(sidecar):
    sidecar.engine.tokens = count()
    await sidecar.open_stream()
    sidecar.engine.thawed.clear()
    await asyncio.sleep(LONG_ENOUGH)
    assert not (await sidecar.state()).unresponsive


async def test_the_health_route_cannot_overrule_counters_that_stand_still(start_sidecar):
    sidecar = await start_sidecar(health={"probe": "http"})
    sidecar.engine.tokens = repeat(7)
    await sidecar.open_stream()
    await sidecar.reaches(lambda state: state.unresponsive)
    assert "/v1/completions" not in sidecar.engine.paths


async def test_a_reranker_is_probed_with_a_rerank(start_sidecar):
    sidecar = await start_sidecar(health={"probe": "rerank"})
    assert "/v1/rerank" in sidecar.engine.paths
    assert "/v1/completions" not in sidecar.engine.paths


async def test_without_counters_a_busy_engine_gets_the_benefit_of_the_doubt(sidecar):
    await sidecar.open_stream()
    sidecar.engine.thawed.clear()
    await asyncio.sleep(LONG_ENOUGH)
    assert not (await sidecar.state()).unresponsive


async def test_what_the_api_process_answers_alone_does_not_hide_a_frozen_core(sidecar):
    sidecar.engine.tokens = repeat(7)
    sidecar.engine.thawed.clear()
    async with asyncio.timeout(20):
        while not (await sidecar.state()).unresponsive:
            assert (await sidecar.echo())[0] == 200
            await asyncio.sleep(TICK / 5)


async def test_no_probe_is_left_open_to_hold_up_the_engines_exit(sidecar):
    sidecar.engine.thawed.clear()
    await eventually(lambda: sidecar.engine.probes)
    assert await sidecar.pre_stop() == 200
    await eventually(lambda: not sidecar.engine.probes)
