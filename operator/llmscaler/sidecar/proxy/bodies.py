"""Keeps a request's body if it may have to be sent twice, and streams it otherwise."""

import asyncio
from contextlib import ExitStack

from llmscaler.sidecar.http.downstream import Downstream
from llmscaler.sidecar.http.messages import Request
from llmscaler.sidecar.proxy.queue import QueueLimitError, RequestQueue

# No more than a connection buffers anyway.
SMALL_BYTES = 64 * 1024


class Body:
    def __init__(self, client: Downstream, request: Request) -> None:
        self.client = client
        # What has been read. Unless that is the whole, the rest is still with the client.
        self.pieces: list[bytes] = []
        self.is_whole = False
        self.length = request.length
        self.bytes_sent = 0
        self._is_socket = request.is_socket
        self._kept = ExitStack()

    @property
    def is_small(self) -> bool:
        return self.length is not None and self.length < SMALL_BYTES

    @property
    def size(self) -> int:
        """Not the declared length, which a client may never send."""
        return (self.length or 0) if self.is_whole else self.bytes_sent

    @property
    def is_uploading(self) -> bool:
        return self.client.is_uploading

    @property
    def is_stalled(self) -> bool:
        return self.client.is_stalled

    @property
    def waits_for_its_client(self) -> bool:
        """To send the rest of the request, or to read what there is of the response."""
        return not self.client.has_sent_all or self.client.is_behind

    async def keep(self, queue: RequestQueue) -> None:
        """What is kept of a large body counts against the queue's bytes until `forget`."""
        if not self.is_small and queue.is_open and not queue.resizing:
            return
        # A client may send a byte at a time, and each piece costs far more than that.
        kept, size = bytearray(), 0
        while not self._is_socket and (piece := await self.client.read()):
            kept += piece
            size += len(piece)
            self.client.note_kept(size)
            # Or it would stay in memory twice for as long as the next one takes.
            del piece
            if len(kept) >= SMALL_BYTES:
                self.pieces.append(bytes(kept))
                kept.clear()
                try:
                    await self._count(queue, len(self.pieces[-1]))
                except QueueLimitError:
                    if not queue.is_open:
                        raise
                    # The engine serves, so it is better tried once than not at all.
                    return
        if kept:
            self.pieces.append(bytes(kept))
        self.is_whole, self.length = True, size

    def forget(self) -> None:
        self.pieces = []
        self._kept.close()
        self.client.note_kept(0)

    async def _count(self, queue: RequestQueue, size: int) -> None:
        if not queue.has_room_for(size) and self.client.refuse_stalled_uploads(SMALL_BYTES):
            # Their tasks give the bytes back.
            await asyncio.sleep(0)
        self._kept.enter_context(queue.keeping(size))
