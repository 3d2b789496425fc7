"""The watchdog, with its second shortened."""

import asyncio
import json
from contextlib import closing
from itertools import count, repeat

import pytest

from llmscaler.sidecar.health import scraper, watchdog
from tests.sidecar.rig import eventually

TICK = 0.05
# Twice as long as an engine with a short prompt is given.
LONG_ENOUGH = 2 * watchdog.UNRESPONSIVE_AFTER * TICK


@pytest.fixture(autouse=True)
def _quick_ticks(monkeypatch):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", TICK)
    monkeypatch.setattr(scraper, "INTERVAL_SECONDS", TICK)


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


async def test_an_idle_engine_is_probed_three_times_a_minute(sidecar):
    await asyncio.sleep(60 * TICK)
    # One more, at its start.
    assert 1 < sidecar.engine.paths.count("/v1/completions") <= 4


async def test_an_engine_that_answers_only_errors_is_dead_without_the_long_wait(sidecar):
    sidecar.engine.works = False
    async with asyncio.timeout(100 * TICK):
        assert "answered 500" in await problem_once(sidecar, lambda state: state.dead)


async def problem_once(sidecar, check):
    await sidecar.reaches(check)
    async with sidecar.session.get(
        f"{sidecar.control}/watch", headers=sidecar.signer.headers("uid")
    ) as stream:
        return json.loads(await stream.content.readline())["problem"]


async def test_a_drain_waits_through_a_pause(sidecar):
    sidecar.engine.tokens = repeat(7)
    stream = await sidecar.open_stream()
    sidecar.engine.thawed.clear()
    await sidecar.intend(draining=True)
    await sidecar.reaches(lambda state: state.unresponsive)
    await asyncio.sleep(LONG_ENOUGH)
    state = await sidecar.state()
    assert (state.dead, state.drained) == (False, False)
    sidecar.engine.finish.set()
    assert await stream.read() == b"last\n"
    assert (await sidecar.reaches(lambda state: state.drained)).cut == 0


async def test_a_drain_does_not_wait_beyond_unresponsive_seconds(start_sidecar):
    sidecar = await start_sidecar(health={"unresponsiveSeconds": 40})
    sidecar.engine.tokens = repeat(7)
    await sidecar.open_stream()
    sidecar.engine.thawed.clear()
    await sidecar.intend(draining=True)
    state = await sidecar.reaches(lambda state: state.drained)
    assert (state.dead, state.cut) == (True, 1)


@pytest.mark.parametrize(("status", "is_alive"), [(429, True), (503, False)])
async def test_a_prompt_429_is_proof_of_life(sidecar, status, is_alive):
    await sidecar.open_stream()
    sidecar.engine.works, sidecar.engine.failure_status = False, status
    await eventually(lambda: sidecar.engine.paths.count("/v1/completions") > 2 * 3)
    await asyncio.sleep(LONG_ENOUGH)
    state = await sidecar.state()
    assert (state.unresponsive, state.dead) == (not is_alive, False)


async def test_a_429_cannot_overrule_counters_that_stand_still(sidecar):
    sidecar.engine.tokens = repeat(7)
    await sidecar.open_stream()
    sidecar.engine.works, sidecar.engine.failure_status = False, 429
    await sidecar.reaches(lambda state: state.unresponsive)


async def test_a_drain_waits_for_background_work_which_counts_as_load(sidecar):
    engine = sidecar.engine
    engine.tokens, engine.running = count(), 2
    assert (await sidecar.echo())[0] == 200
    await sidecar.intend(draining=True)
    await asyncio.sleep(LONG_ENOUGH)
    state = await sidecar.state()
    assert (state.drained, state.load.in_flight) == (False, 2)
    engine.running = 0
    assert (await sidecar.reaches(lambda state: state.drained)).cut == 0


async def test_background_work_that_outlasts_the_drain_is_counted_as_cut(start_sidecar):
    sidecar = await start_sidecar(drain={"timeoutSeconds": 1})
    sidecar.engine.tokens, sidecar.engine.running = count(), 2
    await sidecar.echo()
    await sidecar.intend(draining=True)
    assert (await sidecar.reaches(lambda state: state.drained)).cut == 2


async def test_a_gauge_that_is_stuck_holds_up_no_drain(sidecar):
    sidecar.engine.tokens, sidecar.engine.running = repeat(7), 2
    await sidecar.echo()
    await sidecar.reaches(lambda state: state.load.in_flight == 2)
    await sidecar.intend(draining=True)
    assert (await sidecar.reaches(lambda state: state.drained)).cut == 0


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


async def test_a_failed_scrape_does_not_forget_background_work(sidecar, monkeypatch):
    monkeypatch.setattr(scraper, "BACKGROUND_SHOWS_SECONDS", 5 * TICK)
    engine = sidecar.engine
    engine.tokens, engine.running = count(), 1
    await sidecar.echo()
    await asyncio.sleep(10 * TICK)
    engine.gate_shut = True
    await asyncio.sleep(3 * TICK)
    engine.gate_shut = False
    await asyncio.sleep(3 * TICK)
    assert (await sidecar.state()).load.in_flight == 1


async def test_a_drain_finds_background_work_that_is_older_than_the_sidecar(sidecar):
    sidecar.engine.tokens, sidecar.engine.running = count(), 1
    await sidecar.intend(draining=True)
    await asyncio.sleep(LONG_ENOUGH)
    assert not (await sidecar.state()).drained


async def test_a_stuck_gauge_expires_also_where_no_probe_can_tell(start_sidecar):
    sidecar = await start_sidecar(health={"probe": "http", "unresponsiveSeconds": 1})
    sidecar.engine.tokens, sidecar.engine.running = repeat(7), 1
    await sidecar.echo()
    await sidecar.reaches(lambda state: state.load.in_flight)
    await sidecar.reaches(lambda state: not state.load.in_flight)
