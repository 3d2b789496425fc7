"""Streams of requests and replies, sound or damaged, that arrive cut at any points."""

import asyncio
from itertools import pairwise

import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from llmscaler.sidecar.http.messages import HttpError
from llmscaler.sidecar.http.parsing import END, RequestParser, ResponseParser
from tests.sidecar.proxy.wire import Wire, request

ADMIN = request("/scale_elastic_ep")
EXTRAS = ["Empty:", "A: b c ", "Connection: upgrade", "Upgrade: h2c", "Connection: content-length"]
DAMAGE = [b"\r", b"\n", b"\r\n", b" ", b"\t", b"\0", b":", b";", b"0", b"f", b"/..", ADMIN]

pieces = st.lists(st.binary(min_size=1, max_size=20) | st.just(ADMIN), max_size=3)
quick = settings(deadline=None, database=None, derandomize=True)


@st.composite
def messages(draw, first_line):
    """The bytes of one, and its body."""
    parts, headers = draw(pieces), draw(st.lists(st.sampled_from(EXTRAS), max_size=3, unique=True))
    body = framed = b"".join(parts)
    if draw(st.booleans()):
        headers.append("Transfer-Encoding: chunked")
        framed = b"".join(b"%x;x=y\r\n%b\r\n" % (len(part), part) for part in parts)
        framed += draw(st.sampled_from([b"0\r\n\r\n", b"0\r\nTrailing: x\r\n\r\n"]))
    else:
        headers.append(f"Content-Length: {len(body)}")
    return "\r\n".join([first_line, *headers, "\r\n"]).encode() + framed, body


requests = st.lists(messages("POST /v1/completions HTTP/1.1\r\nHost: x"), min_size=1, max_size=3)
replies = st.lists(messages("HTTP/1.1 200 OK"), min_size=1, max_size=3)


@st.composite
def damaged(draw, streams):
    data = b"".join(each for each, _ in draw(streams))
    for _ in range(draw(st.integers(1, 3))):
        at, lost = draw(st.integers(0, len(data))), draw(st.integers(0, 2))
        data = data[:at] + draw(st.sampled_from([b"", *DAMAGE])) + data[at + lost :]
    return data


def cut(data, draw):
    points = sorted(draw(st.sets(st.integers(0, len(data)), max_size=12)))
    return [data[start:end] for start, end in pairwise([0, *points, len(data)]) if start < end]


def parse(parser, parts):
    """The head and the body of each whole message, and whether an error followed them."""
    whole = []
    try:
        for part in parts:
            parser.feed(part)
            while (event := parser.next()) is not None:
                if not isinstance(event, bytes):
                    head, body = event, b""
                elif event == END:
                    whole.append((head, body))
                else:
                    body += event
    except HttpError:
        return whole, True
    return whole, False


SIDES = st.sampled_from([(RequestParser, requests), (ResponseParser, replies)])


@settings(quick, max_examples=150)
@given(SIDES, st.data())
def test_sound_messages_are_read_the_same_wherever_they_are_cut(side, data):
    parser, sent = side[0], data.draw(side[1])
    stream = b"".join(each for each, _ in sent)
    whole, failed = parse(parser(), cut(stream, data.draw))
    assert ([body for _, body in whole], failed) == ([body for _, body in sent], False)
    assert whole == parse(parser(), [stream])[0]
    assert not any(b"Trailing" in dict(head.headers) for head, _ in whole)


@settings(quick, max_examples=200)
@given(SIDES, st.data())
def test_damaged_messages_are_read_the_same_wherever_they_are_cut(side, data):
    parser, stream = side[0], data.draw(damaged(side[1]))
    assert parse(parser(), cut(stream, data.draw)) == parse(parser(), [stream])


@settings(quick, max_examples=150)
@given(damaged(requests), st.data())
def test_another_parser_finds_just_the_requests_that_the_proxy_accepted(stream, data):
    whole, _ = parse(RequestParser(), [stream])
    passed = []
    for head, body in whole:
        if head.path != "/v1/completions":
            break
        passed.append((head.target, body))

    async def send(parts):
        async with Wire() as wire, asyncio.timeout(20):
            client = await (await wire.start()).connect()
            for part in parts:
                client.writer.write(part)
                await asyncio.sleep(0)
            for _ in passed:
                assert (await client.receive()).body == b"ok"
            return [(each.head.target, each.body) for each in wire.seen]

    assert uvloop.run(send(cut(stream, data.draw))) == passed
