"""Clients that take room or time, and what becomes of everyone else."""

import asyncio
import resource
import tracemalloc

import pytest
from aiohttp import web

from llmscaler.sidecar.http import downstream as client_module
from llmscaler.sidecar.http import limits
from llmscaler.sidecar.http.limits import Limits
from tests.sidecar.proxy.wire import STREAM, request
from tests.sidecar.rig import eventually

MIB = 2**20
UNFINISHED = {
    "head": request("/v1/completions", "X: " + "x" * 100_000)[:-4],
    "small body": request(body=b"x" * 60_000)[:-1],
    "streamed body": request("/v1/completions", "X: " + "x" * 30_000, body=b"x" * MIB)[:40_000],
    "passive body": request("/health", body=b"x" * 60_000)[:-1],
}
CHUNKED = request("/v1/completions", "Transfer-Encoding: chunked")


async def sent(wire, data):
    client = await wire.connect()
    client.writer.write(data)
    await client.writer.drain()
    return client


async def open_stream(wire):
    """Returns what ends it, and gives its body."""
    wire.scripts = [[STREAM, finish := asyncio.Event(), b"4\r\nlast\r\n0\r\n\r\n"]]
    chunks, asking = wire.tracker.chunks, asyncio.create_task(wire.ask(request()))
    await eventually(lambda: wire.tracker.chunks > chunks)

    async def end():
        finish.set()
        return (await asking).body

    return end


async def refusal(client):
    reply = await asyncio.wait_for(client.receive(), 10)
    return reply.head.status_code, reply.headers.get("retry-after")


async def drip(client, piece, count):
    for _ in range(count):
        client.writer.write(piece)
        await asyncio.sleep(0.02)


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setattr(client_module, "HEAD_SECONDS", 0.5)
    monkeypatch.setattr(client_module, "BODY_SECONDS", 0.5)


@pytest.mark.parametrize("kind", UNFINISHED)
async def test_unfinished_requests_make_room_and_stay_within_the_budget(unstarted, kind):
    wire = await unstarted.start(limits=Limits(1000, 2 * MIB))
    end = await open_stream(wire)
    tracemalloc.start()
    try:
        flood = [await sent(wire, UNFINISHED[kind]) for _ in range(120)]
        assert await refusal(flood[0]) == await refusal(flood[80]) == (503, "5")
        ours = tracemalloc.Filter(True, "*/llmscaler/sidecar/*")
        taken = sum(each.size for each in tracemalloc.take_snapshot().filter_traces([ours]).traces)
    finally:
        tracemalloc.stop()
    assert taken < 3 * MIB
    assert (await wire.ask(request(body=b"x" * 60_000))).body == b"ok"
    assert await end() == b"firstlast"


async def test_an_upload_that_progresses_outlasts_a_flood_that_came_after_it(unstarted):
    wire = await unstarted.start(limits=Limits(16, 64 * MIB))
    upload, flood = await sent(wire, request(body=b"x" * 40 * 2048)[: -40 * 2048]), []
    for _ in range(40):
        flood.append(await sent(wire, request(body=b"x" * 999)[:-900]))
        flood[max(len(flood) - 10, 0)].writer.write(b"x")
        await drip(upload, b"x" * 2048, 1)
        if len(flood) == 17:
            assert await refusal(flood[0]) == (503, "5")
    assert (await upload.receive()).body == b"ok"


async def test_a_new_connection_is_spared_while_others_take_the_memory(unstarted, monkeypatch):
    monkeypatch.setattr(limits, "SPARED_SECONDS", 3600)
    wire = await unstarted.start(limits=Limits(1000, MIB))
    late = await wire.connect()
    flood = [await sent(wire, UNFINISHED["head"]) for _ in range(20)]
    assert await refusal(flood[0]) == (503, "5")
    assert (await late.ask(request())).body == b"ok"


async def test_a_port_full_of_streams_refuses_the_newcomer_until_one_ends(unstarted):
    wire = await unstarted.start(limits=Limits(2, 64 * MIB))
    ends = [await open_stream(wire) for _ in range(2)]
    assert await refusal(await sent(wire, request())) == (503, "5")
    assert [await end() for end in ends] == [b"firstlast"] * 2
    assert (await wire.ask(request())).body == b"ok"


async def test_an_idle_connection_makes_room_without_a_reply(unstarted):
    wire = await unstarted.start(limits=Limits(1, 64 * MIB))
    idle = await wire.connect()
    await idle.ask(request())
    assert (await wire.ask(request())).body == b"ok"
    assert await asyncio.wait_for(idle.receive(), 10) is None


async def test_refused_connections_are_bounded_too(unstarted, monkeypatch):
    monkeypatch.setattr(client_module, "LINGER_SECONDS", 3600)
    wire = await unstarted.start(limits=Limits(16, 64 * MIB))
    for _ in range(40):
        await wire.ask(request("/nowhere"))
    await eventually(lambda: len(wire.tracker._connections) == 2)


async def test_a_queue_that_fills_the_budget_is_kept_and_gives_its_room_back(
    unstarted, monkeypatch
):
    # Each round's connections stay, idle, and must yield to the next round's bodies.
    monkeypatch.setattr(limits, "SPARED_SECONDS", 0)
    wire = await unstarted.start(limits=Limits(1000, MIB))
    for _ in range(3):
        wire.queue.close()
        queued = []
        for count in range(1, 13):
            queued.append(await sent(wire, request(body=b"x" * 58_000)))
            await eventually(lambda count=count: wire.tracker.load.queued == count)
        assert await refusal(await sent(wire, request(body=b"x" * 58_000))) == (503, "5")
        wire.queue.open()
        assert {(await client.receive()).body for client in queued} == {b"ok"}


async def test_a_client_that_does_not_read_goes_only_when_room_is_short(unstarted, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_SECONDS", 0)
    wire = await unstarted.start(limits=Limits(1, 64 * MIB))
    wire.scripts = [[b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 32 * MIB]]
    await sent(wire, request())
    await eventually(lambda: any(body.client.is_behind for body in wire.tracker.bodies))

    async def is_served():
        return (await wire.ask(request())).body == b"ok"

    await eventually(is_served)


async def test_unread_replies_stay_within_the_budget(unstarted):
    wire = await unstarted.start(limits=Limits(1000, MIB // 4))
    wire.scripts = [[send := asyncio.Event(), b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 32 * MIB]] * 6
    for _ in range(6):
        await sent(wire, request())
    await eventually(lambda: len(wire.seen) == 6)
    send.set()
    await eventually(lambda: wire.tracker.requests <= 3)


async def test_a_stalled_upload_yields_the_queues_bytes(wire, monkeypatch):
    monkeypatch.setattr(client_module, "STALLED_SECONDS", 0.2)
    wire.queue.close()
    stalled = await sent(wire, request(body=b"x" * 63 * MIB)[:-1])
    await eventually(lambda: wire.tracker.requests and not wire.tracker.load.queued)
    honest = await sent(wire, request(body=b"x" * 2 * MIB))
    assert await refusal(stalled) == (503, "5")
    wire.queue.open()
    assert (await honest.receive()).body == b"ok"


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize(
    ("start", "piece"),
    [
        (request("/v1/completions", "X: x")[:-4], b"x" * 100),
        (request("/v1/completions", "Content-Length: 60000"), b"x"),
        (request(body=b"x" * MIB)[:-10_000], b"x"),
        (CHUNKED, b"1\r\nx\r\n"),
        (CHUNKED, b""),
    ],
    ids=["head", "small body", "after a fast start", "chunks", "silence"],
)
async def test_a_trickle_gets_408_and_frees_the_engine(wire, start, piece):
    client = await sent(wire, start)
    dripping = asyncio.create_task(drip(client, piece, 1000))
    assert await refusal(client) == (408, "5")
    dripping.cancel()
    await eventually(lambda: not wire.open and not wire.tracker.requests)


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize("size", [500, 2000], ids=["kept", "streamed"])
async def test_a_slow_steady_upload_has_no_time_limit(wire, size):
    client = await sent(wire, request("/v1/completions", f"Content-Length: {75 * size}"))
    await drip(client, b"x" * size, 75)
    assert ((await client.receive()).body, len(wire.seen[0].body)) == (b"ok", 75 * size)


@pytest.mark.usefixtures("_impatient")
async def test_time_that_is_not_the_clients_does_not_count(unstarted):
    async def engine(request):
        await outlasted.wait()
        while await request.content.readany():
            pass
        return web.Response(text="ok")

    outlasted = asyncio.Event()
    wire = await unstarted.start(engine)
    idle, waiting = await wire.connect(), await sent(wire, request(body=b"hi"))
    held_back = asyncio.create_task(wire.ask(request(body=b"x" * 32 * MIB)))
    for _ in range(2):
        assert await refusal(await sent(wire, b"POST /")) == (408, "5")
    outlasted.set()
    replies = [await held_back, await waiting.receive(), await idle.ask(request())]
    assert [reply.body for reply in replies] == [b"ok"] * 3


@pytest.mark.parametrize("size", [1000, MIB], ids=["kept", "streamed"])
async def test_a_stalled_upload_is_no_load_until_it_goes_on(wire, monkeypatch, size):
    monkeypatch.setattr(client_module, "STALLED_SECONDS", 0.2)
    wire.scripts, data = [[STREAM]], request(body=b"x" * size)
    client = await sent(wire, data[:200])
    await eventually(lambda: wire.tracker.requests and not wire.tracker.load.requests, 10)
    # The watchdog gives a prompt time by its size.
    assert all(body.size < 200 for body in wire.tracker.bodies)
    client.writer.write(data[200:])
    await eventually(lambda: wire.tracker.load.in_flight == 1)


def test_connections_fit_the_descriptors(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (4096, 4096))
    fitted = limits.within_descriptors(limits.PROXY_LIMITS)
    control = limits.CONTROL_LIMITS.connections + limits.CONTROL_LIMITS.lingering
    assert 3800 < 2 * fitted.connections + fitted.lingering + control < 4096
