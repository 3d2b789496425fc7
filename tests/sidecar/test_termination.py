"""Commands, the drain, the preStop hook and the GPU hold."""

import asyncio
import time

import aiohttp
import pytest

from llmscaler.api import signing
from llmscaler.api.signing import Signer
from llmscaler.sidecar import pod
from tests.sidecar.rig import eventually

LONGER_THAN_QUIET = 0.7


async def test_only_a_fresh_command_from_the_operator_to_this_pod_is_obeyed(sidecar, monkeypatch):
    drain = {"intent": {"draining": True, "serial": 1}}
    forged = [{}, Signer().headers("uid", drain), sidecar.signer.headers("another-pod", drain)]
    with monkeypatch.context() as patch:
        patch.setattr(signing, "LIFETIME_SECONDS", -60)
        forged.append(sidecar.signer.headers("uid", drain))
    assert [await sidecar.put(headers) for headers in forged] == [403] * 4
    assert await sidecar.pre_stop(token="guess") == 403
    state = await sidecar.state()
    assert (state.intent.draining, state.terminating) == (False, False)


async def test_a_replayed_command_is_refused(sidecar):
    earlier = sidecar.signer.headers("uid", {"intent": {"draining": True, "serial": 0}})
    await sidecar.intend(draining=False)
    assert await sidecar.put(earlier) == 409


async def test_a_drain_serves_on_moves_clients_and_waits_for_open_requests(sidecar):
    assert "Connection" not in (await sidecar.echo())[2]
    stream = await sidecar.open_stream()
    await sidecar.intend(draining=True)
    status, _, headers = await sidecar.echo()
    assert (status, headers["Connection"]) == (200, "close")
    await asyncio.sleep(LONGER_THAN_QUIET)
    assert not (await sidecar.state()).drained
    sidecar.engine.finish.set()
    assert await stream.read() == b"last\n"
    assert (await sidecar.reaches(lambda state: state.drained)).cut == 0


async def test_a_drain_can_be_taken_back(sidecar):
    await sidecar.intend(draining=True)
    await sidecar.reaches(lambda state: state.drained)
    await sidecar.intend(draining=False)
    assert not (await sidecar.state()).drained
    assert "Connection" not in (await sidecar.echo())[2]


async def test_min_seconds_counts_from_the_last_reply(start_sidecar):
    sidecar = await start_sidecar(drain={"minSeconds": 1})
    stream = await sidecar.open_stream()
    await sidecar.intend(draining=True)
    await asyncio.sleep(LONGER_THAN_QUIET)
    finished = time.monotonic()
    sidecar.engine.finish.set()
    await stream.read()
    await sidecar.reaches(lambda state: state.drained)
    assert time.monotonic() - finished >= 1


async def test_pre_stop_drains_with_no_operator(sidecar):
    stream = await sidecar.open_stream()
    hook = asyncio.create_task(sidecar.pre_stop())
    await sidecar.reaches(lambda state: state.terminating)
    await asyncio.sleep(LONGER_THAN_QUIET)
    assert not hook.done()
    assert not await sidecar.ready()
    sidecar.engine.finish.set()
    assert (await stream.read(), await hook) == (b"last\n", 200)


async def test_a_deleted_pod_serves_on_until_a_watching_operator_says_otherwise(sidecar):
    async with await sidecar.watch():
        hook = asyncio.create_task(sidecar.pre_stop())
        await asyncio.sleep(LONGER_THAN_QUIET)
        assert (hook.done(), await sidecar.ready()) == (False, True)
        await sidecar.intend(draining=True)
        assert await hook == 200


async def test_at_its_deadline_a_drain_cuts_and_counts(start_sidecar):
    sidecar = await start_sidecar(drain={"timeoutSeconds": 1})
    stream = await sidecar.open_stream()
    assert await sidecar.pre_stop() == 200
    with pytest.raises(aiohttp.ClientError):
        await stream.read()
    assert (await sidecar.state()).cut == 1


async def test_the_sidecar_outlives_the_engine_until_the_hold_is_lifted(sidecar):
    async with await sidecar.watch():
        await sidecar.intend(hold=True)
        sidecar.sigterm.set()
        await asyncio.sleep(0.3)
        assert (await sidecar.state()).engine_stopped
        await sidecar.intend(hold=False)
        await eventually(sidecar.task.done)
    assert sidecar.task.exception() is None


async def test_a_hold_ends_at_its_own_deadline(start_sidecar):
    sidecar = await start_sidecar(hold_seconds=1)
    async with await sidecar.watch():
        await sidecar.intend(hold=True)
        sidecar.sigterm.set()
        assert await eventually(sidecar.task.done)


async def test_a_hold_ends_when_the_operator_stays_away(sidecar, monkeypatch):
    monkeypatch.setattr(pod, "TAKEOVER_SECONDS", 0.2)
    await sidecar.intend(hold=True)
    (await sidecar.watch()).close()
    sidecar.sigterm.set()
    assert await eventually(sidecar.task.done)


async def test_a_deleted_pod_serves_on_through_a_change_of_operator(sidecar):
    (await sidecar.watch()).close()
    hook = asyncio.create_task(sidecar.pre_stop())
    await asyncio.sleep(LONGER_THAN_QUIET)
    assert not hook.done()
    await sidecar.intend(draining=True)
    assert await hook == 200
