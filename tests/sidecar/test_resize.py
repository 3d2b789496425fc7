import asyncio
import io

import pytest

from tests.sidecar.rig import eventually


@pytest.fixture
async def leader(start_sidecar):
    sidecar = await start_sidecar(gpus_per_elastic_rank=1)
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
    engine.prepared.set()
    engine.committed.set()
    stream = await leader.open_stream()
    await leader.intend(ranks=3)
    await leader.reaches(lambda state: state.resize)
    held = asyncio.create_task(leader.echo())
    await leader.reaches(lambda state: state.load.queued == 1)
    engine.finish.set()
    assert (await stream.read(), (await held)[0]) == (b"last\n", 200)
    await leader.reaches(at_rest(3))
    assert engine.resizes == [(3, 0)]


async def test_a_shrink_is_taken_back_without_a_call(leader):
    leader.engine.size = 3
    await leader.open_stream()
    await leader.intend(ranks=2)
    await leader.reaches(lambda state: state.resize)
    held = asyncio.create_task(leader.echo())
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
    await leader.reaches(lambda state: state.resize)
    async with asyncio.timeout(10), leader.session.get(f"{leader.url}/v1/models") as reply:
        assert reply.status == 200


async def test_a_body_too_large_to_keep_still_passes_while_the_engine_prepares(leader):
    await leader.intend(ranks=3)
    await eventually(lambda: leader.engine.resizes)
    body = b"x" * 65 * 2**20
    status, echoed, _ = await leader.echo(io.BytesIO(body))
    assert (status, echoed == body) == (200, True)
