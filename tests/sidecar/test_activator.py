import asyncio
import time

from llmscaler.sidecar.http import downstream
from tests.sidecar.rig import eventually


async def test_a_stream_is_held_until_there_is_an_engine_and_then_passed_on(start_sidecar, sidecar):
    activator = await start_sidecar(served_model="m")
    held = asyncio.create_task(activator.open_stream())
    await activator.reaches(lambda state: state.load.queued == 1)
    await activator.intend(upstreams=[sidecar.ip])
    stream = await held
    sidecar.engine.finish.set()
    assert (await stream.read(), stream.headers["Connection"]) == (b"last\n", "close")


async def test_an_engine_that_has_just_gone_costs_no_request(start_sidecar):
    activator, gone, alive = (
        await start_sidecar(served_model="m"),
        await start_sidecar(),
        await start_sidecar(),
    )
    gone.sigterm.set()
    await gone.task
    await activator.intend(upstreams=[gone.ip, alive.ip])
    assert [(await activator.echo())[:2] for _ in range(3)] == [(200, b"hello")] * 3


async def test_holding_ends_with_503_and_retry_after(start_sidecar):
    activator = await start_sidecar(served_model="m", health={"startupTimeoutSeconds": 1})
    status, body, headers = await activator.echo()
    assert (status, headers["Retry-After"], b"waited 1 s" in body) == (503, "5", True)


async def test_health_checks_and_scrapes_are_answered_and_are_no_demand(start_sidecar):
    activator = await start_sidecar(served_model="m")
    before = (await activator.state()).load
    for path in ("/health", "/metrics", "/v1/models"):
        async with activator.session.get(activator.url + path) as reply:
            assert reply.status == 200
            body = await reply.read()
    assert b'"id": "m"' in body
    assert (await activator.state()).load == before


async def test_an_old_connection_is_told_to_reconnect(sidecar, monkeypatch):
    async def is_told():
        return (await sidecar.echo())[2].get("Connection") == "close"

    monkeypatch.setattr(downstream, "MAX_AGE_SECONDS", (0.5, 0.5))
    began = time.monotonic()
    await eventually(is_told)
    assert time.monotonic() - began >= 0.5
