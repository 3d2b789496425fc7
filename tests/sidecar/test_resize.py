import asyncio
import io
from itertools import count

import aiohttp
import pytest
from aiohttp import web

from llmscaler.sidecar.health import watchdog
from llmscaler.sidecar.resize import placement, resizer
from tests.builders import ELASTIC
from tests.sidecar.rig import eventually


@pytest.fixture(autouse=True)
def _quick_looks(monkeypatch):
    monkeypatch.setattr(placement, "LOOK_SECONDS", 0.05)


@pytest.fixture
async def leader(start_sidecar):
    sidecar = await start_sidecar(gpus_per_elastic_rank=1, elastic=ELASTIC)
    await sidecar.reaches(lambda state: state.placement)
    return sidecar


def at_rest(size):
    return lambda state: state.resize is None and state.placement.size == size


@pytest.mark.parametrize("size", [10, 500_000])
async def test_growth_serves_through_preparation_and_queues_through_the_commit(leader, size):
    engine = leader.engine
    await leader.intend(ranks=3)
    await eventually(lambda: engine.resizes)
    assert (await leader.echo())[0] == 200
    engine.prepared.set()
    await eventually(lambda: engine.gate_shut)
    held = asyncio.create_task(leader.echo(io.BytesIO(b"x" * size)))
    await leader.reaches(lambda state: state.load.queued == 1)
    engine.committed.set()
    assert (await held)[:2] == (200, b"x" * size)
    state = await leader.reaches(at_rest(3))
    assert state.placement.rank_ips == ["127.9.9.0", "127.9.9.1", "127.9.9.2"]


async def test_a_shrink_calls_the_engine_only_when_it_is_empty(leader):
    engine = leader.engine
    engine.size = 4
    # Or a look at Ray that is under way would make this a growth from 2.
    await leader.reaches(at_rest(4))
    engine.prepared.set()
    engine.committed.set()
    stream = await leader.open_stream()
    await leader.intend(ranks=3)
    held = await leader.first_held_echo()
    engine.finish.set()
    assert (await stream.read(), (await held)[0]) == (b"last\n", 200)
    await leader.reaches(at_rest(3))
    assert engine.resizes == [(3, 0)]


async def test_a_shrink_is_taken_back_without_a_call(leader):
    leader.engine.size = 3
    await leader.open_stream()
    await leader.intend(ranks=2)
    held = await leader.first_held_echo()
    await leader.intend(ranks=3)
    assert ((await held)[0], leader.engine.resizes) == (200, [])


async def test_the_engine_is_not_called_until_ray_has_the_gpus(leader):
    leader.engine.gpus = 2
    await leader.reaches(lambda state: state.placement.gpus == 2)
    await leader.intend(ranks=3)
    await asyncio.sleep(1.2)
    assert leader.engine.resizes == []
    leader.engine.gpus = 3
    assert await eventually(lambda: leader.engine.resizes) == [(3, 0)]


@pytest.mark.parametrize(("status", "phase"), [(400, "Refused"), (408, "Failed"), (500, "Failed")])
async def test_an_unsuccessful_call_is_reported_and_not_repeated(leader, status, phase):
    leader.engine.scale_status = status
    await leader.intend(ranks=3)
    state = await leader.reaches(lambda state: state.resize and not state.resize.running)
    await asyncio.sleep(0.7)
    assert (state.resize.phase, len(leader.engine.resizes)) == (phase, 1)
    assert (await leader.echo())[0] == 200


async def test_stopping_a_follower_drains_the_engine_only_if_it_holds_a_rank(leader, start_sidecar):
    stream = await leader.open_stream()
    spare = await start_sidecar(leader_ip=leader.ip, pod_ip="127.9.9.3")
    assert await spare.pre_stop() == 200
    assert not (await leader.state()).terminating
    holder = await start_sidecar(leader_ip=leader.ip, pod_ip="127.9.9.1")
    hook = asyncio.create_task(holder.pre_stop())
    await leader.reaches(lambda state: state.terminating)
    assert not hook.done()
    leader.engine.finish.set()
    assert (await stream.read(), await hook) == (b"last\n", 200)


async def test_health_checks_pass_the_queue(leader):
    leader.engine.size = 3
    await leader.open_stream()
    await leader.intend(ranks=2)
    held = await leader.first_held_echo()
    async with asyncio.timeout(10), leader.session.get(f"{leader.url}/v1/models") as reply:
        assert (reply.status, held.done()) == (200, False)
    held.cancel()


async def test_a_body_too_large_to_keep_still_passes_while_the_engine_prepares(leader):
    await leader.intend(ranks=3)
    await eventually(lambda: leader.engine.resizes)
    body = b"x" * 65 * 2**20
    status, echoed, _ = await leader.echo(io.BytesIO(body))
    assert (status, echoed == body) == (200, True)


async def test_a_steered_shrink_waits_only_for_requests_that_may_be_on_a_departing_rank(leader):
    engine = leader.engine
    engine.version, engine.size = "0.31.0", 4
    unsteered, first_finish = await leader.open_stream(), engine.finish
    await leader.intend(ranks=2)
    engine.finish = asyncio.Event()
    # Closing a stream ends its request, which nothing had steered.
    while engine.ranks_asked_for[-1] is None:
        (await leader.open_stream()).close()
    steered = [await leader.open_stream() for _ in range(4)]
    assert (sorted(engine.ranks_asked_for[-4:]), engine.resizes) == (["0", "0", "1", "1"], [])
    assert (await leader.echo())[0] == 200

    first_finish.set()
    assert await eventually(lambda: engine.resizes) == [(2, 4)]
    unsteerable = asyncio.create_task(leader.echo())
    await leader.reaches(lambda state: state.load.queued == 1)
    steered.append(await leader.open_stream())
    for event in (engine.prepared, engine.committed, engine.finish):
        event.set()
    assert {await stream.read() for stream in [unsteered, *steered]} == {b"last\n"}
    assert (await unsteerable)[0] == 200
    await leader.reaches(at_rest(2))
    await leader.open_stream()
    assert engine.ranks_asked_for[-1] is None


@pytest.mark.parametrize(("version", "open_at_the_call"), [("0.1.dev9", 0), ("0.26.0", 1)])
async def test_a_release_that_does_not_serve_while_it_grows_gets_no_request(
    leader, version, open_at_the_call
):
    engine = leader.engine
    engine.version = version
    await leader.open_stream()
    await leader.intend(ranks=3)
    await eventually(lambda: "/version" in engine.paths)
    if not open_at_the_call:
        await asyncio.sleep(0.3)
        engine.finish.set()
    assert await eventually(lambda: engine.resizes) == [(3, open_at_the_call)]
    held = asyncio.create_task(leader.echo())
    await leader.reaches(lambda state: state.load.queued == 1)
    engine.prepared.set()
    engine.committed.set()
    assert (await held)[0] == 200


@pytest.mark.parametrize(
    ("version", "ranks", "cause"),
    [("0.33.0", 1, "outside the 2 to 4"), ("0.33.0", 5, "outside"), ("0.9.2", 3, "0.10 or later")],
)
async def test_what_would_harm_the_engine_is_refused_without_a_call(leader, version, ranks, cause):
    leader.engine.version, leader.engine.gpus = version, 8
    await leader.intend(ranks=ranks)
    state = await leader.reaches(lambda state: state.resize and not state.resize.running)
    assert (state.resize.phase, cause in state.resize.message) == ("Refused", True)
    assert leader.engine.resizes == []


async def test_no_growth_while_ray_shows_the_actor_of_a_removed_rank(leader):
    engine = leader.engine
    engine.size, engine.actors = 3, [{"node_id": "2", "placement_group_id": "removed"}]
    engine.prepared.set()
    engine.committed.set()
    await leader.intend(ranks=2)
    await eventually(lambda: engine.resizes)
    assert (await leader.reaches(at_rest(2))).placement.lingering_ips == ["127.9.9.2"]
    await leader.intend(ranks=3)
    await asyncio.sleep(1.2)
    assert len(engine.resizes) == 1
    engine.actors = []
    await leader.reaches(at_rest(3))


async def test_a_paused_engine_passes_requests_to_another_which_never_passes_them_back(
    leader, start_sidecar
):
    other = await start_sidecar(gpus_per_elastic_rank=1)
    for each in (leader, other):
        each.engine.size = 3
        await each.open_stream()
    await other.intend(upstreams=[leader.ip])
    await leader.intend(ranks=2, upstreams=[other.ip])
    await leader.reaches(lambda state: state.resize)
    while "/v1/embeddings" not in other.engine.paths:
        assert (await leader.echo())[0] == 200

    await other.intend(ranks=2, upstreams=[leader.ip])
    held = await leader.first_held_echo(held_by=other)
    assert (await leader.state()).load.requests == 1
    await other.intend(ranks=3)
    assert (await held)[0] == 200


async def test_a_commit_that_never_ends_fails_and_its_requests_go_to_the_replacement(
    start_sidecar, monkeypatch
):
    leader = await start_sidecar(gpus_per_elastic_rank=1, drain={"timeoutSeconds": 1})
    # Only now, so that a request may be held for longer than the commit takes to fail.
    monkeypatch.setattr(resizer, "COMMIT_SECONDS", 0)
    leader.engine.prepared.set()
    await leader.intend(ranks=3)
    await eventually(lambda: leader.engine.gate_shut)
    held = asyncio.create_task(leader.echo())
    state = await leader.reaches(lambda state: not state.resize.running)
    assert (state.resize.phase, state.resize.still_serves) == ("Failed", False)
    await leader.intend(ranks=3, upstreams=[(await start_sidecar()).ip])
    assert (await held)[0] == 200
    assert (await leader.restart()).resize == state.resize


async def test_a_restarted_sidecar_repeats_the_same_target_whatever_is_wanted_now(leader):
    engine = leader.engine
    await leader.intend(ranks=4)
    await eventually(lambda: engine.resizes)
    assert (await leader.restart()).resize.phase == "Calling"
    await leader.intend(ranks=3)
    engine.prepared.set()
    engine.committed.set()
    await leader.reaches(lambda state: state.placement and at_rest(3)(state))
    assert [size for size, _ in engine.resizes] == [4, 4, 3]
    assert (await leader.restart()).resize is None


async def test_requests_frozen_by_a_failed_commit_do_not_hold_up_the_drain(leader, start_sidecar):
    await leader.open_stream()
    leader.engine.scale_status, leader.engine.works = 500, False
    await leader.intend(ranks=3)
    await leader.reaches(lambda state: state.resize and state.resize.phase == "Failed")
    await leader.intend(ranks=3, draining=True, upstreams=[(await start_sidecar()).ip])
    assert (await leader.reaches(lambda state: state.drained)).cut == 1


async def test_a_shrink_has_deadlines_for_the_requests_in_its_way_and_for_its_commit(
    start_sidecar, monkeypatch
):
    monkeypatch.setattr(resizer, "COMMIT_SECONDS", 0)
    leader = await start_sidecar(gpus_per_elastic_rank=1, drain={"timeoutSeconds": 1})
    leader.engine.size = 3
    endless = await leader.open_stream()
    await leader.intend(ranks=2)
    with pytest.raises(aiohttp.ClientPayloadError):
        await endless.read()
    state = await leader.reaches(lambda state: not state.resize.running)
    assert (state.cut, state.resize.phase, state.resize.still_serves) == (1, "Failed", False)


async def test_the_spare_follower_of_a_refused_growth_goes_alone(leader, start_sidecar):
    leader.engine.scale_status = 400
    await leader.intend(ranks=3)
    await leader.reaches(lambda state: state.resize and state.resize.phase == "Refused")
    spare = await start_sidecar(leader_ip=leader.ip, pod_ip="127.9.9.2")
    assert await spare.pre_stop() == 200
    assert not (await leader.state()).terminating


async def test_a_dead_worker_ends_its_requests_and_new_ones_go_to_the_replacement(
    leader, start_sidecar
):
    stream = await leader.open_stream()
    leader.engine.dead_ranks = [1]
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    state = await leader.state()
    assert (state.lost_worker, state.cut) == ("the Worker of rank 1 has died", 1)
    held = await leader.first_held_echo()
    await leader.intend(ranks=3, upstreams=[(await start_sidecar()).ip])
    assert ((await held)[0], leader.engine.resizes) == (200, [])


async def test_an_engine_that_restarts_after_losing_a_worker_serves_again(leader):
    leader.engine.dead_ranks = [1]
    await leader.reaches(lambda state: state.lost_worker)
    await leader.site.stop()
    await leader.reaches(lambda state: not (state.serving or state.lost_worker))
    leader.engine.dead_ranks = []
    await web.TCPSite(leader.runner, leader.ip, 8200).start()
    await leader.reaches(lambda state: state.serving)
    assert (await leader.echo())[0] == 200


@pytest.mark.parametrize(("rank", "still_serves"), [(1, False), (2, True)])
async def test_a_death_during_a_growth_ends_the_call(leader, rank, still_serves):
    await leader.intend(ranks=3)
    await eventually(lambda: leader.engine.resizes)
    leader.engine.joining, leader.engine.dead_ranks = 1, [rank]
    await leader.reaches(lambda state: not state.resize.running)
    await asyncio.sleep(0.3)
    state = await leader.state()
    assert f"rank {rank} has died" in state.resize.message
    assert (state.resize.still_serves, state.lost_worker is None) == (still_serves,) * 2


async def test_the_ranks_that_a_shrink_removes_may_die(leader):
    engine = leader.engine
    engine.size = 3
    await leader.reaches(at_rest(3))
    await leader.intend(ranks=2)
    await eventually(lambda: engine.resizes)
    engine.dead_ranks = [2]
    await asyncio.sleep(0.5)
    engine.prepared.set()
    engine.committed.set()
    await leader.reaches(at_rest(2))
    await asyncio.sleep(0.3)
    assert (await leader.state()).lost_worker is None


async def test_a_shrink_waits_for_background_work(leader):
    engine = leader.engine
    engine.size, engine.tokens, engine.running = 3, count(), 1
    await leader.reaches(at_rest(3))
    await leader.echo()
    await leader.intend(ranks=2)
    await asyncio.sleep(1.5)
    assert engine.resizes == []
    engine.running = 0
    await eventually(lambda: engine.resizes)


async def test_an_engine_whose_new_rank_died_takes_no_requests_when_it_is_about_to_exit(
    leader, monkeypatch
):
    await leader.intend(ranks=3)
    await eventually(lambda: leader.engine.resizes)
    leader.engine.joining, leader.engine.dead_ranks = 1, [2]
    await leader.reaches(lambda state: state.resize.still_serves)
    stream = await leader.open_stream()
    monkeypatch.setattr(resizer, "JOIN_TIMEOUT_SECONDS", resizer.FINISH_SECONDS)
    await leader.reaches(lambda state: not state.resize.still_serves)
    (await leader.first_held_echo()).cancel()
    leader.engine.finish.set()
    assert await stream.read() == b"last\n"


async def test_a_restarted_sidecar_finds_the_dead_worker_of_an_engine_that_never_answers(leader):
    leader.engine.thawed.clear()
    await leader.restart()
    leader.engine.dead_ranks = [0]
    assert not (await leader.reaches(lambda state: state.lost_worker)).serving


async def test_a_long_commit_that_no_client_meets_is_not_taken_for_death(
    start_sidecar, monkeypatch
):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.02)
    leader = await start_sidecar(gpus_per_elastic_rank=1, health={"unresponsiveSeconds": 30})
    leader.engine.prepared.set()
    await leader.intend(ranks=3)
    await eventually(lambda: leader.engine.gate_shut)
    await asyncio.sleep(2)
    state = await leader.state()
    assert (state.resize.phase, state.unresponsive) == ("Calling", False)


@pytest.mark.parametrize("limit", [0, 300])
async def test_a_death_after_a_long_wait_for_a_new_rank_names_that_wait(leader, monkeypatch, limit):
    monkeypatch.setattr(resizer, "JOIN_TIMEOUT_SECONDS", limit)
    await leader.intend(ranks=3)
    await eventually(lambda: leader.engine.resizes)
    leader.engine.dead_ranks = [0]
    state = await leader.reaches(lambda state: not state.resize.running)
    assert ("s to join" in state.resize.message) == (limit == 0)


async def test_requests_that_end_during_a_commit_are_not_taken_for_background_work(leader):
    engine = leader.engine
    engine.tokens, engine.running = count(), 1
    stream = await leader.open_stream()
    await eventually(lambda: engine.paths.count("/metrics") > 2)
    engine.prepared.set()
    await leader.intend(ranks=3)
    await eventually(lambda: engine.gate_shut)
    engine.finish.set()
    await stream.read()
    scrapes = engine.paths.count("/metrics")
    await eventually(lambda: engine.paths.count("/metrics") > scrapes + 1)
    assert (await leader.state()).load.in_flight == 0
