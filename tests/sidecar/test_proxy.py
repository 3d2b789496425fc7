import asyncio
import gzip
import io
import os

import aiohttp
import pytest
from yarl import URL

from llmscaler.sidecar.proxy.bodies import KeptBytes, QueueLimitError
from llmscaler.sidecar.proxy.queue import RequestQueue
from tests.sidecar.rig import eventually

HIDDEN = [
    "/scale_elastic_ep",
    "//scale_elastic_ep",
    "/v1/../scale_elastic_ep",
    "/v1/completions/../../scale_elastic_ep",
    "/v1/responses/%2e%2e/cancel",
    "/v1/responses/..%2f..%2fscale_elastic_ep",
    "/%73cale_elastic_ep",
    "/v1/completions%0a",
    "/invocations",
    "/v1/load_lora_adapter",
    "/collective_rpc",
]


async def test_admin_routes_are_hidden_however_they_are_spelled(sidecar):
    sidecar.engine.paths.clear()
    for path in HIDDEN:
        async with sidecar.session.post(URL(sidecar.url + path, encoded=True)) as reply:
            assert reply.status == 404, path
    assert set(sidecar.engine.paths) <= {"/metrics"}


async def test_a_request_is_counted_from_arrival_to_its_last_byte(sidecar):
    stream = await sidecar.open_stream()
    assert (await sidecar.state()).load.in_flight == 1
    sidecar.engine.finish.set()
    assert await stream.read() == b"last\n"
    await sidecar.reaches(lambda state: state.load.requests == 0)


async def test_a_client_that_leaves_frees_its_slot_in_the_engine(sidecar):
    (await sidecar.open_stream()).close()
    await eventually(lambda: sidecar.engine.open == 0)
    assert (await sidecar.state()).load.requests == 0


async def test_a_broken_stream_is_never_made_to_look_whole(sidecar):
    stream = await sidecar.open_stream("?crash")
    sidecar.engine.finish.set()
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()


async def test_bodies_and_headers_pass_unchanged(sidecar):
    packed = gzip.compress(os.urandom(5 * 2**20), compresslevel=1)
    headers = {"Content-Encoding": "gzip", "Authorization": "Bearer key"}
    status, body, echoed = await sidecar.echo(io.BytesIO(packed), headers=headers, expect100=True)
    assert (status, body == packed) == (200, True)
    assert headers.items() <= echoed.items()


async def test_health_200_does_not_make_an_engine_serve(start_sidecar):
    sidecar = await start_sidecar(works=False)
    await eventually(lambda: "/v1/completions" in sidecar.engine.paths)
    assert not await sidecar.ready()
    sidecar.engine.works = True
    await eventually(sidecar.ready)


async def test_an_engine_that_closes_its_port_stops_serving_and_clients_are_told(sidecar):
    await sidecar.runner.cleanup()
    await sidecar.reaches(lambda state: not state.serving)
    status, body, _ = await sidecar.echo()
    assert (status, b"the engine did not answer" in body) == (502, True)


async def test_the_queue_is_bounded_in_count_bytes_and_time():
    queue, bodies = RequestQueue("engine", max_seconds=0.1, max_requests=1), KeptBytes(10)
    queue.close()
    deadline = asyncio.get_running_loop().time() + 0.1
    first = asyncio.create_task(queue.next_route("/", deadline, may_fail_over=True))
    await asyncio.sleep(0)
    with pytest.raises(QueueLimitError, match="too many requests"):
        await queue.next_route("/", deadline, may_fail_over=True)
    with pytest.raises(QueueLimitError, match="waited"):
        await first
    for _ in range(2):
        with (
            bodies.keeping(6),
            pytest.raises(QueueLimitError, match="too many bytes"),
            bodies.keeping(6),
        ):
            pass


@pytest.mark.parametrize("path", ["/score", "/tokenize", "/detokenize"])
async def test_routes_that_the_engine_leaves_open_need_the_api_key(sidecar, path):
    async def status(**headers):
        async with sidecar.session.post(f"{sidecar.url}{path}", headers=headers) as reply:
            return reply.status

    assert [await status(), await status(Authorization="Bearer x")] == [401, 401]
    assert await status(Authorization="Bearer key") == 200
