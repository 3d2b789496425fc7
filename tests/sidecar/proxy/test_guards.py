"""Nothing reaches the engine but requests for listed paths, in the proxy's own framing."""

import logging

import pytest

from tests.sidecar.proxy.wire import CLOSE, STREAM, request
from tests.sidecar.rig import eventually

ADMIN = request("/scale_elastic_ep", body=b"{}")
SOCKET = ("Connection: Upgrade", "Upgrade: websocket")
H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
CHUNKED = "Transfer-Encoding: chunked"


def targets(wire):
    return [message.head.target.decode() for message in wire.seen]


@pytest.mark.parametrize(
    "target",
    [
        "/scale_elastic_ep",
        "/scale_elastic_ep?/v1/completions",
        "/scale_elastic_ep#/v1/completions",
        "/scale_elastic_ep;/v1/completions",
        "/v1/completions;/../../scale_elastic_ep",
        "/v1/completions/..;/..;/scale_elastic_ep",
        "/v1/responses/../cancel",
        "/v1/responses/%252e%252e/cancel",
        "/v1/responses/..\\..\\scale_elastic_ep",
        "/v1/responses/\xc0\xae\xc0\xae",
        "/v1/completions\t/../../scale_elastic_ep",
        "/v1/completions\0",
        "/v1//completions",
        "/V1/completions",
        "//v1/completions",
        "//qwen/v1/completions",
        "http://qwen/scale_elastic_ep",
        "http://v1/completions",
        "http://qwen?/v1/completions",
        "scale_elastic_ep",
        "*",
    ],
)
async def test_no_spelling_of_another_path_passes(wire, target):
    assert (await wire.ask(request(target))).head.status_code in (400, 404)
    assert wire.connections == 0


async def test_the_engine_is_given_the_very_path_that_was_matched(wire):
    await wire.ask(request("http://elsewhere/v1/completions?a=%2F#/../../scale_elastic_ep"))
    assert (targets(wire), wire.seen[0].headers["host"]) == (["/v1/completions?a=%2F"], "qwen:8000")


@pytest.mark.parametrize("host", ["x/health?", "x#", "x?", "a@b", "x\\y", "a\r\nHost: b"])
async def test_a_host_that_could_pass_for_a_path_is_refused(wire, host):
    reply = await wire.ask(request().replace(b"qwen:8000", host.encode()))
    assert (reply.head.status_code, b"Host" in reply.body, wire.seen) == (400, True, [])


@pytest.mark.parametrize(
    "headers",
    [
        ["Content-Length: 5", CHUNKED],
        [CHUNKED, "Content-Length: 5"],
        ["Content-Length: 5", "Content-Length: 500"],
        ["Content-Length: 5, 5"],
        ["Content-Length: +5"],
        ["Content-Length: 0x5"],
        ["Content-Length : 5"],
        ["Content-Length: 99999999999999999999999"],
        ["Content-Length: 5", "Transfer-Encoding:"],
        ["Transfer-Encoding: identity"],
        ["Transfer-Encoding: gzip, chunked"],
        ["Transfer-Encoding:\x0bchunked"],
        [CHUNKED, CHUNKED],
        ["X: a\r\n " + CHUNKED],
        ["X: a\n" + CHUNKED],
        ["X: a\r" + CHUNKED],
        ["X: a\0"],
        [*SOCKET, "Content-Length: 5"],
        [*H2C, "Content-Length: 5", CHUNKED],
    ],
    ids=repr,
)
async def test_framing_that_two_parsers_could_read_differently_is_refused(wire, headers):
    client = await wire.connect()
    reply = await client.ask(request("/v1/completions", *headers) + b"0\r\n\r\n" + ADMIN)
    assert (reply.head.status_code, await client.receive(), wire.seen) == (400, None, [])


@pytest.mark.parametrize(
    "data",
    [
        request("/v1/completions", CHUNKED, version="1.0") + b"0\r\n\r\n",
        request("/v1/completions", CHUNKED) + b"2\nab\n0\r\n\r\n" + ADMIN,
        request("/v1/completions", CHUNKED) + b"2\r\nabXX0\r\n\r\n" + ADMIN,
        request("/v1/completions", CHUNKED) + b"2;" + b"x" * 2**18,
        request("/v1/completions", "X: " + "x" * 2**18),
        request("/v1/completions", *["X: x"] * 200),
        request("qwen:8200", method="CONNECT") + ADMIN,
        request(version="2.0"),
        b"GET /v1/models\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"\x16\x03\x01\x02\x00",
        b"\r\n" * 2**17,
    ],
    ids=lambda data: repr(data[-20:]),
)
async def test_what_is_not_http_gets_400_and_the_engine_no_request(wire, data):
    reply = await wire.ask(data)
    assert (reply.head.status_code, b"malformed" in reply.body) == (400, True)
    await eventually(lambda: not wire.open)
    assert (wire.seen, wire.tracker.requests) == ([], 0)


@pytest.mark.parametrize(
    "data",
    [
        request("/v1/completions", body=ADMIN),
        request("/v1/models", method="GET", body=ADMIN),
        request("/v1/completions", "Connection: content-length", body=ADMIN),
        request("/v1/completions", *H2C, body=ADMIN),
        request("/v1/completions", "Connection: transfer-encoding", CHUNKED)
        + b"%x\r\n%b\r\n0\r\nUpgrade: trailer\r\n\r\n" % (len(ADMIN), ADMIN),
    ],
    ids=["plain", "get", "length named as hop-by-hop", "h2c offered", "trailer"],
)
async def test_a_request_hidden_in_a_body_stays_a_body(wire, data):
    client = await wire.connect()
    await client.ask(data)
    await client.ask(request("/health"))
    assert [message.body for message in wire.seen] == [ADMIN, b""]
    assert "upgrade" not in wire.seen[0].headers


@pytest.mark.parametrize("headers", [(), H2C])
async def test_each_pipelined_request_is_checked(wire, headers):
    client = await wire.connect()
    replies = [await client.ask(request("/v1/completions", *headers) + ADMIN)]
    replies.append(await client.receive())
    assert [reply.head.status_code for reply in replies] == [200, 404]
    assert targets(wire) == ["/v1/completions"]


async def test_nothing_passes_after_a_refused_upgrade(wire):
    client = await wire.connect()
    reply = await client.ask(request("/v1/realtime", *SOCKET, method="GET") + ADMIN)
    assert (reply.body, await client.receive()) == (b"ok", None)
    await eventually(lambda: not wire.open)
    assert targets(wire) == ["/v1/realtime"]


async def test_an_engine_cannot_open_a_tunnel_that_was_not_asked_for(wire):
    wire.scripts = [[b"HTTP/1.1 101 \r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n"]]
    assert (await wire.ask(request() + ADMIN)).head.status_code == 502
    await eventually(lambda: not wire.open)
    assert targets(wire) == ["/v1/completions"]


@pytest.mark.parametrize("path", ["/v1/completions", "/health", "/scale_elastic_ep"])
async def test_sockets_open_only_on_socket_paths(wire, path):
    reply = await wire.ask(request(path, *SOCKET, method="GET"))
    assert (reply.head.status_code, wire.seen) == (404, [])


async def test_no_key_reaches_a_log_or_an_error(unstarted, caplog):
    caplog.set_level(logging.DEBUG, "llmscaler")
    wire = await unstarted.start(api_key="secret-right")
    key = "Authorization: Bearer secret-offered"
    wire.scripts = [[b"secret-echoed\r\n\r\n"], [STREAM, CLOSE]]
    replies = [
        await wire.ask(data)
        for data in (
            request("/score?secret", key),
            request("/secret", key),
            request("/score", key + "\0"),
            request("http://secret:secret", key),
            request("/v1/completions?secret", key),
        )
    ]
    assert [reply.head.status_code for reply in replies] == [401, 404, 400, 400, 502]
    client = await wire.connect()
    client.writer.write(request("/v1/completions?secret", key))
    await eventually(lambda: "broke off" in caplog.text)
    assert "secret" not in caplog.text + repr(replies)
