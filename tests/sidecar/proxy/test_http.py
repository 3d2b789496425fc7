"""The corners of HTTP, and engines that misbehave."""

import asyncio

import h11
import pytest

from llmscaler.sidecar.http import downstream as client_module
from llmscaler.sidecar.proxy import upstream
from llmscaler.sidecar.proxy.queue import FAILOVER_HEADER
from tests.sidecar.proxy.wire import CLOSE, OK, RESET, STREAM, Wire, request
from tests.sidecar.rig import eventually

UNFRAMED = b"HTTP/1.1 200 OK\r\n\r\nfirst"
SHORT = b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nfirst"


def refusal(text):
    return b"HTTP/1.1 503 \r\nContent-Length: %d\r\n\r\n%b" % (len(text), text)


@pytest.fixture
def _never_idle(monkeypatch):
    """Or a stall between two requests would cost the engine's connection."""
    monkeypatch.setattr(upstream, "IDLE_SECONDS", 3600)


@pytest.mark.usefixtures("_never_idle")
async def test_both_connections_are_kept_and_pipelined_replies_keep_their_order(wire):
    wire.scripts = [[STREAM, b"0\r\n\r\n"], [OK], [refusal(b"busy")]]
    client = await wire.connect()
    client.writer.write(b"".join(request(body=b"%d" % number) for number in range(3)))
    assert [(await client.receive()).body for _ in range(3)] == [b"first", b"ok", b"busy"]
    assert ([each.body for each in wire.seen], wire.connections) == ([b"0", b"1", b"2"], 1)
    await eventually(lambda: wire.tracker.responses_by_status == {200: 2, 503: 1})


async def test_end_to_end_headers_pass_both_ways_and_others_do_not(wire):
    headers = ["A: 1", "Empty:", "A: \xe9", "Big: " + "x" * 60_000]
    hops = ["Connection: Hop", "Hop: 1", "Keep-Alive: 5", "Proxy-Authorization: x"]
    wire.scripts = [[OK.replace(b"OK", "\r\n".join(["OK", *headers, *hops]).encode("latin-1"))]]
    reply = await wire.ask(request("/v1/completions", *headers, *hops))
    for message in (wire.seen[0], reply):
        passed = [each for each in message.head.headers if each[0] != b"host"][:-1]
        assert passed == [(b"a", b"1"), (b"empty", b""), (b"a", b"\xe9"), (b"big", b"x" * 60_000)]


async def test_an_http_1_0_client_gets_no_chunks_and_may_keep_its_connection(wire):
    wire.scripts = [[OK], [STREAM, b"0\r\n\r\n"]]
    client = await wire.connect()
    ask = b"POST /v1/completions HTTP/1.0\r\nConnection: keep-alive\r\n\r\n"
    assert (await client.ask(ask)).headers["connection"] == "keep-alive"
    reply = await client.ask(ask)
    assert (reply.body, reply.headers) == (b"first", {"connection": "close"})
    assert wire.seen[0].headers["host"] == f"{wire.ip}:8200"


@pytest.mark.parametrize(
    ("method", "head"),
    [
        ("HEAD", b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\n"),
        ("HEAD", b"HTTP/1.1 503 \r\nTransfer-Encoding: chunked\r\n\r\n"),
        ("GET", b"HTTP/1.1 204 \r\n\r\n"),
        ("GET", b"HTTP/1.1 304 \r\nContent-Length: 7\r\n\r\n"),
    ],
)
async def test_a_reply_with_no_body_is_not_waited_on(wire, method, head):
    wire.scripts = [[head]]
    client = await wire.connect()
    reply = await client.ask(request("/v1/models", method=method), method)
    assert reply.headers == ({"content-length": "7"} if b"7" in head else {})
    assert (await client.ask(request())).body == b"ok"


async def test_our_own_answer_to_head_has_no_body(wire):
    client = await wire.connect()
    assert (await client.ask(request("/nowhere", method="HEAD"), "HEAD")).head.status_code == 404
    assert await client.receive() is None


async def test_100_continue_is_ours_and_the_engines_interim_replies_are_dropped(wire):
    wire.scripts = [[b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 \r\nLink: x\r\n\r\n", OK]]
    client = await wire.connect()
    client.writer.write(request("/v1/completions", "Expect: 100-continue", "Content-Length: 2"))
    assert await client.reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert (await client.ask(b"hi")).body == b"ok"
    assert (wire.seen[0].body, "expect" in wire.seen[0].headers) == (b"hi", False)


async def test_a_reply_that_ends_with_its_connection_is_framed_for_the_client(wire):
    wire.scripts = [[UNFRAMED, CLOSE]]
    client = await wire.connect()
    assert [(await client.ask(request())).body for _ in range(2)] == [b"first", b"ok"]


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize(
    ("start", "ending"),
    [(STREAM, CLOSE), (STREAM, RESET), (STREAM, b"junk"), (SHORT, CLOSE), (UNFRAMED, RESET)],
)
async def test_a_broken_reply_never_looks_whole(wire, version, start, ending):
    wire.scripts = [[start, then := asyncio.Event(), ending]]
    asking = asyncio.create_task(wire.ask(request(version=version)))
    await eventually(lambda: wire.tracker.chunks)
    then.set()
    with pytest.raises((h11.RemoteProtocolError, ConnectionResetError)):
        await asking
    assert wire.tracker.requests == 0


async def test_a_stream_that_a_drain_cuts_looks_broken_to_an_http_1_0_client(wire):
    wire.scripts = [[STREAM]]
    asking = asyncio.create_task(wire.ask(request(version="1.0")))
    await eventually(lambda: wire.tracker.chunks)
    wire.tracker.close_connections()
    with pytest.raises(ConnectionResetError):
        await asking


@pytest.mark.parametrize(
    "garbage",
    [
        b"",
        b"\0\xff" * 10,
        b"SSH-2.0-OpenSSH\r\n",
        b"HTTP/1.1 200 OK\r\nContent-",
        b"HTTP/1.1 000 OK\r\n\r\n",
        b"HTTP/1.1 999 OK\r\n\r\n",
        b"HTTP/1.1 101 OK\r\n\r\n",
        b"HTTP/1.1 199 OK\r\nContent-Length: 2\r\n\r\nok",
        b"HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nX: " + b"x" * 2**18,
        b"HTTP/1.1 503 OK\r\nContent-Length: 9\r\n\r\n",
    ],
    ids=lambda data: repr(data[:50]),
)
async def test_garbage_from_the_engine_is_a_502(wire, garbage):
    wire.scripts = [[garbage, CLOSE]]
    reply = await wire.ask(request())
    assert (reply.head.status_code, b"the engine" in reply.body) == (502, True)
    assert (await wire.ask(request())).body == b"ok"


async def test_bytes_after_a_reply_never_become_the_next_clients_reply(wire):
    wire.scripts = [[OK + OK.replace(b"ok", b"no")]]
    assert [(await wire.ask(request())).body for _ in range(2)] == [b"ok", b"ok"]


@pytest.mark.usefixtures("_never_idle")
@pytest.mark.parametrize("ending", [CLOSE, RESET])
async def test_a_kept_connection_that_closes_under_a_request_costs_nothing(wire, ending):
    wire.scripts = [[OK], [ending]]
    assert [(await wire.ask(request(body=b"hi"))).body for _ in range(2)] == [b"ok", b"ok"]
    assert (wire.seen[-1].body, wire.connections) == (b"hi", 2)


async def test_a_request_that_the_engine_had_begun_to_answer_is_not_sent_again(wire):
    wire.scripts = [[OK], [b"HTTP/1.1 200 OK\r\n", CLOSE]]
    assert [(await wire.ask(request())).head.status_code for _ in range(2)] == [200, 502]


async def test_a_body_that_cannot_be_sent_twice_takes_a_new_connection(wire):
    await wire.ask(request())
    await wire.ask(request(body=b"x" * 2**17))
    assert wire.connections == 2


async def test_idle_connections_are_closed(wire, monkeypatch):
    monkeypatch.setattr(upstream, "IDLE_SECONDS", 0.01)
    wire.scripts = [[answer := asyncio.Event(), OK]]
    client = await wire.connect()
    client.writer.write(request())
    await eventually(lambda: wire.seen)
    monkeypatch.setattr(client_module, "IDLE_SECONDS", 0.01)
    answer.set()
    assert "connection" not in (await client.receive()).headers
    assert await client.receive() is None
    await eventually(lambda: not wire.open)


async def test_only_a_503_for_scaling_is_sent_again(unstarted):
    turned_away = []
    wire = await unstarted.start(on_turned_away=lambda: turned_away.append(wire.tracker.in_flight))
    wire.scripts = [[refusal(b"The model is currently scaling.")], [refusal(b"x" * 2**18)]]
    reply = await wire.ask(request(body=b"hi"))
    assert (reply.head.status_code, reply.body == b"x" * 2**18, turned_away) == (503, True, [0])
    assert [each.body for each in wire.seen] == [b"hi", b"hi"]


async def test_a_detour_is_marked_counted_apart_and_taken_only_once(wire):
    async with Wire() as peer:
        await peer.start()
        peer.scripts = [[STREAM, finish := asyncio.Event(), b"0\r\n\r\n"]]
        wire.queue.close()
        wire.queue.fail_over_to([peer.url])
        marked = asyncio.create_task(wire.ask(request("/v1/completions", f"{FAILOVER_HEADER}: 1")))
        failed_over = asyncio.create_task(wire.ask(request()))
        await eventually(lambda: peer.tracker.chunks and wire.tracker.requests == 2)
        assert (wire.tracker.failed_over, wire.tracker.in_flight, wire.tracker.chunks) == (1, 0, 0)
        finish.set()
        wire.queue.open()
        assert [(await failed_over).body, (await marked).body] == [b"first", b"ok"]
        assert FAILOVER_HEADER.lower() in peer.seen[0].headers


@pytest.mark.parametrize(
    ("data", "script"),
    [
        (request(), []),
        (request(), [STREAM]),
        (request(body=b"x" * 2**17)[:-1], None),
        (request() * 2, [STREAM]),
    ],
    ids=["before the reply", "during it", "during the upload", "with a request pipelined"],
)
async def test_the_engine_is_let_go_when_a_client_leaves(wire, data, script):
    wire.scripts = [script]
    client = await wire.connect()
    client.writer.write(data)
    await eventually(lambda: wire.open and (script is None or wire.seen))
    client.writer.close()
    await eventually(lambda: not wire.open)
    assert (wire.tracker.requests, wire.tracker.in_flight, wire.tracker.bodies) == (0, 0, set())


async def test_clients_that_reset_at_any_moment_leave_nothing_behind(wire):
    wire.scripts = [[STREAM]] * 60
    for number in range(60):
        client = await wire.connect()
        client.writer.write(request())
        for _ in range(number % 20):
            await asyncio.sleep(0)
        client.reset()
    await eventually(lambda: not wire.open and not wire.tracker.requests)
    assert wire.seen


async def test_a_client_that_leaves_the_queue_gives_its_bytes_back(wire):
    wire.queue.close()
    for _ in range(2):
        client = await wire.connect()
        client.writer.write(request(body=b"x" * 40 * 2**20))
        await client.writer.drain()
        await eventually(lambda: wire.tracker.load.queued)
        client.writer.close()
        await eventually(lambda: not wire.tracker.requests)
    assert (wire.tracker.responses_by_status, wire.connections) == ({}, 0)


async def test_a_client_that_sends_all_before_it_reads_still_hears_a_refusal(wire):
    wire.queue.close()
    client = await wire.connect()
    client.writer.write(request(body=b"x" * 80 * 2**20))
    await client.writer.drain()
    reply = await client.receive()
    assert (reply.headers["retry-after"], b"too many bytes" in reply.body) == ("5", True)


async def test_opening_events_comments_and_errors_are_no_tokens(wire):
    pieces = [b"a", b"b", b": keep-alive", b"token"]
    steps = [asyncio.Event() for _ in pieces]
    script = [STREAM]
    for step, piece in zip(steps, pieces, strict=True):
        script += [step, b"%x\r\n%b\r\n" % (len(piece), piece)]
    wire.scripts = [[refusal(b"busy")], script]
    await wire.ask(request())
    (await wire.connect()).writer.write(request())
    for count, step in enumerate(steps, 1):
        await eventually(lambda count=count: wire.tracker.chunks == count)
        assert wire.tracker.token_chunks == 0
        step.set()
    await eventually(lambda: wire.tracker.token_chunks == 1)
