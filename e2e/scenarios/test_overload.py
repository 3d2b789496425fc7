"""A flood of uploads that never end, at one pod."""

import asyncio
import resource
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress

import pytest

from e2e.harness.load import complete_once
from e2e.scenarios.steps import faults, is_ready, pod_url, serving

pytestmark = pytest.mark.alone

UPLOADS = 6000
AT_ONCE = 100
# Small enough for the proxy to keep it whole. With no budget, 6,000 pass the memory limit.
UPLOAD = b"POST /v1/completions HTTP/1.1\r\nHost: llm\r\nContent-Length: 65000\r\n\r\n" + bytes(
    64000
)
# A minute, at the simulator's 20 tokens a second.
TOKENS = 1200


@pytest.fixture
def _many_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    assert before[1] > UPLOADS + 500, "raise the hard limit on open files"
    resource.setrlimit(resource.RLIMIT_NOFILE, (before[1], before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


async def begin_upload(stack, ip):
    reader, writer = await asyncio.open_connection(ip, 8000)
    # Through the writer, which would close the connection if nothing kept it.
    stack.callback(lambda: writer.transport.abort())
    writer.write(UPLOAD)
    return reader


async def outcome(reader):
    """The status of the reply. One that was pushed out early may have been reset instead."""
    with suppress(ConnectionError):
        return (await reader.readline())[9:12].decode() or "closed"
    return "closed"


@pytest.mark.usefixtures("_many_descriptors")
async def test_unfinished_uploads_cut_no_stream_and_keep_nobody_out(space, figure):
    await serving(space, 1)
    [name] = space.pods("llm")
    url, ip = pod_url(space, name), space.all_pods[name]["status"]["podIP"]
    streams = [asyncio.create_task(complete_once(url, TOKENS)) for _ in range(4)]
    async with asyncio.timeout(20):
        while (await space.requests_by_pod("llm"))[name] < len(streams):
            await asyncio.sleep(0.05)

    async with AsyncExitStack() as stack:
        uploads = []
        async with asyncio.timeout(45):
            while len(uploads) < UPLOADS:
                uploads += await asyncio.gather(*(begin_upload(stack, ip) for _ in range(AT_ONCE)))
        began = time.monotonic()
        async with asyncio.timeout(15):
            assert (await complete_once(url, 5)).fault is None
        figure("seconds for a new request after the flood", time.monotonic() - began)
        assert not any(stream.done() for stream in streams)
        async with asyncio.timeout(60):
            outcomes = Counter([await outcome(reader) for reader in uploads])

    # Some were pushed out for room, and the rest ran out of time.
    assert {"503", "408"} <= set(outcomes) <= {"503", "408", "closed"}, outcomes
    assert await faults(streams) == []
    assert list(space.pods("llm")) == [name]
    await space.until(lambda: is_ready(space.all_pods[name]))
    status = space.all_pods[name]["status"]
    containers = status["containerStatuses"] + status["initContainerStatuses"]
    assert {each["restartCount"] for each in containers} == {0}
