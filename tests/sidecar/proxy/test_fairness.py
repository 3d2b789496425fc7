import asyncio
import resource
import socket
from contextlib import ExitStack

from llmscaler.sidecar.http.fairness import ReadFairness
from tests.sidecar.rig import eventually

STREAMS = 1500


class Endless(asyncio.Protocol):
    """A stream that always has more."""

    def __init__(self, turns, peer):
        self.turns, self.peer, self.reads = turns, peer, 0

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.reads += 1
        self.peer.send(data)
        self.turns.note_read(self.transport)


async def test_tasks_get_their_turn_among_busy_streams_and_no_stream_starves():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    loop, turns, streams = asyncio.get_running_loop(), ReadFairness(), []
    with ExitStack() as stack:
        for _ in range(STREAMS):
            ours, peer = socket.socketpair()
            streams.append(stream := Endless(turns, stack.enter_context(peer)))
            await loop.connect_accepted_socket(lambda stream=stream: stream, ours)
            stack.callback(stream.transport.abort)
        for stream in streams:
            stream.peer.send(b"x")
        for _ in range(20):
            await asyncio.sleep(0)
        assert sum(stream.reads for stream in streams) < 5 * STREAMS
        await eventually(lambda: min(stream.reads for stream in streams) > 5)
