"""Keeps the event loop turning when there are more tokens than one core can pass on.

While 1024 sockets are ready, libuv polls up to 48 times over before it runs a task or a timer.
New requests, the kubelet's probes and the operator's commands would wait for seconds. So after
one long turn the streams queue up and are read a few in each, until the queue has emptied.
"""

import asyncio
from collections import deque

LONG_TURN_READS = 512
STREAMS_PER_TURN = 128


class ReadFairness:
    def __init__(self) -> None:
        self._reads = 0
        self._queue: deque[asyncio.Transport] = deque()

    def note_read(self, source: asyncio.Transport) -> None:
        self._reads += 1
        # Asking to hear of every turn would cost a quiet proxy more than its reads do.
        if self._reads == LONG_TURN_READS:
            asyncio.get_running_loop().call_soon(self._turned)
        elif self._reads > 2 * LONG_TURN_READS and source.is_reading():
            source.pause_reading()
            self._queue.append(source)

    def _turned(self) -> None:
        for _ in range(min(len(self._queue), STREAMS_PER_TURN)):
            if not (source := self._queue.popleft()).is_closing():
                source.resume_reading()
        if self._queue:
            asyncio.get_running_loop().call_soon(self._turned)
        else:
            self._reads = 0
