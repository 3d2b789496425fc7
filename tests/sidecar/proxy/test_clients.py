"""Real clients, large bodies, slow readers and WebSockets, against a real HTTP server."""

import asyncio
import copy
import gzip
import hashlib
import json
import os
import re
import shutil
import tracemalloc

import aiohttp
import httpx
import openai
import pytest
from aiohttp import web

from llmscaler.engines import ENGINES
from tests.sidecar.proxy.wire import request
from tests.sidecar.rig import eventually

BLOCK = os.urandom(2**16)
BLOCKS = 2048


async def digest(request):
    found = hashlib.sha256()
    async for piece in request.content.iter_any():
        found.update(piece)
    return web.Response(text=found.hexdigest())


async def echo_socket(request):
    socket = web.WebSocketResponse(protocols=["realtime"], max_msg_size=0)
    await socket.prepare(request)
    await socket.send_str("hello")
    async for message in socket:
        if message.data == b"crash":
            request.transport.abort()
        else:
            await socket.send_bytes(message.data)
    return socket


@pytest.fixture
async def session():
    async with aiohttp.ClientSession() as session:
        yield session


async def test_the_openai_sdk_streams_and_uploads_audio(unstarted):
    async def engine(request):
        if "audio" in request.path:
            form = await request.clone(client_max_size=2**23).post()
            sound = form["file"].file.read()
            return web.json_response({"text": hashlib.sha256(sound).hexdigest()})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for message in (await request.json())["messages"]:
            event = json.dumps({"choices": [{"delta": message}]})
            await response.write(f"data: {event}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response

    wire, sound = await unstarted.start(engine), BLOCK * 64
    async with openai.AsyncOpenAI(base_url=f"{wire.url}/v1", api_key="k", max_retries=0) as client:
        messages = [{"role": "user", "content": word} for word in "abc"]
        stream = await client.chat.completions.create(model="m", messages=messages, stream=True)
        assert [event.choices[0].delta.content async for event in stream] == ["a", "b", "c"]
        heard = await client.audio.transcriptions.create(model="m", file=("a.wav", sound))
        assert heard.text == hashlib.sha256(sound).hexdigest()


async def test_httpx_sends_gzip_in_chunks_and_is_answered_in_gzip(unstarted):
    async def engine(request):
        coding = {"Content-Encoding": request.headers["Content-Encoding"]}
        return web.Response(body=await request.content.read(), headers=coding)

    async def pieces():
        packed = gzip.compress(BLOCK * 4)
        for start in range(0, len(packed), 1000):
            yield packed[start : start + 1000]

    wire = await unstarted.start(engine)
    async with httpx.AsyncClient(trust_env=False, headers={"Content-Encoding": "gzip"}) as client:
        reply = await client.post(f"{wire.url}/v1/embeddings", content=pieces())
    assert (reply.headers["Content-Encoding"], reply.content == BLOCK * 4) == ("gzip", True)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("flag", ["--http1.0", "--http1.1", "--http2"])
async def test_curl_uploads(unstarted, flag):
    wire, body = await unstarted.start(digest), BLOCK * 32
    curl = await asyncio.create_subprocess_exec(
        *("curl", "--silent", "--noproxy", "*", flag, "--data-binary", "@-"),
        f"{wire.url}/v1/completions",
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    output, _ = await curl.communicate(body)
    assert (curl.returncode, output.decode()) == (0, hashlib.sha256(body).hexdigest())


async def test_a_reply_that_comes_before_the_upload_ends_is_delivered(unstarted):
    async def engine(_):
        return web.Response(status=401, text="no")

    wire = await unstarted.start(engine)
    reply = await wire.ask(request(body=BLOCK * 16)[: len(BLOCK)])
    assert (reply.head.status_code, reply.headers["connection"]) == (401, "close")


async def test_a_reader_that_stalls_holds_back_both_directions_in_bounded_memory(unstarted):
    async def engine(request):
        response = web.StreamResponse(headers={"Content-Length": str(request.content_length)})
        await response.prepare(request)
        async for piece in request.content.iter_any():
            await response.write(piece)
        return response

    async def upload():
        nonlocal sent
        client.writer.write(request("/v1/embeddings", f"Content-Length: {len(BLOCK) * BLOCKS}"))
        for sent in range(1, BLOCKS + 1):  # noqa: B007
            client.writer.write(BLOCK)
            await client.writer.drain()

    wire, sent, before = await unstarted.start(engine), 0, -1
    client = await wire.connect()
    tracemalloc.start()
    try:
        uploading = asyncio.create_task(upload())
        await eventually(lambda: wire.tracker.in_flight)
        while sent != before:
            before = sent
            await asyncio.sleep(0.2)
        assert (sent < BLOCKS, wire.tracker.in_flight) == (True, 1)
        await client.reader.readuntil(b"\r\n\r\n")
        for _ in range(BLOCKS):
            assert await client.reader.readexactly(len(BLOCK)) == BLOCK
        await uploading
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # For 128 MiB each way, and with the buffers of the client and the engine included.
    assert peak < 8 * 2**20


async def test_a_socket_carries_frames_and_is_a_request_on_an_unknown_rank(unstarted, session):
    wire = await unstarted.start(echo_socket)
    url = f"{wire.url}/v1/realtime"
    async with session.ws_connect(url, protocols=["realtime"], max_msg_size=0) as socket:
        assert (await socket.receive_str(), socket.protocol) == ("hello", "realtime")
        for data in (b"x", BLOCK * 128):
            await socket.send_bytes(data)
            assert await socket.receive_bytes() == data
        assert (wire.tracker.in_flight, [*wire.tracker.ranks_of.values()]) == (1, [None])
        assert wire.tracker.chunks == 0
    assert socket.close_code == aiohttp.WSCloseCode.OK
    await eventually(lambda: not wire.tracker.requests)


async def test_a_socket_waits_in_the_queue_and_its_breaking_shows(unstarted, session):
    wire = await unstarted.start(echo_socket)
    wire.queue.close()
    opening = asyncio.ensure_future(session.ws_connect(f"{wire.url}/v1/realtime"))
    await eventually(lambda: wire.tracker.load.queued)
    wire.queue.open()
    async with await opening as socket:
        await socket.send_bytes(b"crash")
        assert [message.data async for message in socket] == ["hello"]
        assert socket.close_code == aiohttp.WSCloseCode.ABNORMAL_CLOSURE
    await eventually(lambda: not wire.tracker.requests)


async def test_a_socket_that_the_engine_leaves_open_needs_the_api_key(unstarted, session):
    engine = copy.copy(ENGINES["vllm"])
    engine.unguarded_paths = re.compile("/v1/realtime")
    wire = await unstarted.start(echo_socket, engine, api_key="key")
    url = f"{wire.url}/v1/realtime"
    with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
        await session.ws_connect(url)
    async with session.ws_connect(url, headers={"Authorization": "Bearer key"}) as socket:
        assert await socket.receive_str() == "hello"
