"""Which of a sidecar's reports wake the loop."""

import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from llmscaler.api import names, sidecar
from llmscaler.api.sidecar import Intent, Load, SidecarState
from llmscaler.api.signing import Signer
from llmscaler.common.tasks import until
from llmscaler.controller.sources import sidecars as links
from llmscaler.controller.sources.sidecars import SidecarError, Sidecars

KEY, PODS = ("ns", "llm"), {"uid": "127.0.0.1"}


def tens(loads):
    return sum(load.requests for load in loads.values()) // 10


@pytest.fixture
async def wakes(monkeypatch):
    """Sends a report, and tells whether that woke the loop, which then follows with `digest`."""
    reports, woken = asyncio.Queue(), []

    async def watch(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write((await reports.get()).to_json().encode() + b"\n")

    async def send(digest, in_flight, **fields):
        sidecars.follow(KEY, PODS, digest)
        woken.clear()
        state = SidecarState(load=Load(in_flight=in_flight), **fields)
        reports.put_nowait(state)
        await until(lambda: woken or sidecars.state(KEY, "uid") == state)
        return woken == [KEY]

    app = web.Application()
    app.add_routes([web.get(sidecar.WATCH_PATH, watch)])
    async with (
        TestServer(app) as server,
        aiohttp.ClientSession() as session,
        asyncio.TaskGroup() as tasks,
    ):
        monkeypatch.setattr(names, "CONTROL_PORT", server.port)
        sidecars = Sidecars(session, tasks, Signer(), woken.append)
        send.state = lambda: sidecars.state(KEY, "uid")
        yield send
        sidecars.follow(KEY, {}, None)


async def test_load_wakes_the_loop_only_when_it_moves_the_digest(wakes):
    assert [await wakes(tens, each) for each in (1, 9, 10, 12, 3)] == [1, 0, 1, 0, 1]


async def test_without_a_digest_all_but_load_does(wakes):
    assert [await wakes(None, each) for each in (1, 99)] == [True, False]
    assert await wakes(None, 99, serving=True)


async def test_a_report_that_cannot_be_used_makes_its_pod_silent_and_ends_nothing(wakes):
    def tenths(loads):
        return sum(load.requests for load in loads.values()) / 10

    await wakes(tenths, 1)
    assert await wakes(tenths, 10**400)
    assert wakes.state() is None


async def test_a_refusal_and_a_closed_port_are_named_once_they_have_lasted(monkeypatch):
    async def refuse(_):
        raise web.HTTPForbidden

    monkeypatch.setattr(links, "UNREACHABLE_AFTER_SECONDS", 0.5)
    app, woken = web.Application(), []
    app.add_routes([web.get(sidecar.WATCH_PATH, refuse)])
    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        sidecars = Sidecars(session, tasks, Signer(), woken.append)
        async with TestServer(app) as server:
            monkeypatch.setattr(names, "CONTROL_PORT", server.port)
            sidecars.follow(KEY, PODS, None)
            await until(lambda: woken, 20)
            refused = sidecars.problem(KEY, "uid")
        await until(lambda: len(woken) > 1, 20)
        closed = sidecars.problem(KEY, "uid")
        sidecars.follow(KEY, {}, None)
        with pytest.raises(SidecarError):
            await sidecars.send(KEY, "uid", Intent())
    assert ("clocks" in refused, "cannot reach port" in closed) == (True, True)
