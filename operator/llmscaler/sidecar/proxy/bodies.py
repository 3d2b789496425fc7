"""Keeps a request's body if it may have to be sent twice, and streams it otherwise."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http import HTTPStatus

from llmscaler.sidecar.http.downstream import Downstream
from llmscaler.sidecar.http.messages import HttpError, Request

# No more than a connection buffers anyway.
SMALL_BYTES = 64 * 1024


class QueueLimitError(HttpError):
    """A request cannot be held any longer, or at all."""

    def __init__(self, cause: str) -> None:
        message = f"the model cannot take requests yet: {cause}"
        super().__init__(HTTPStatus.SERVICE_UNAVAILABLE, message)


class KeptBytes:
    """Bounds the large bodies that stay in memory."""

    def __init__(self, most: int = 64 * 2**20) -> None:
        self._free = most

    def has_room_for(self, size: int) -> bool:
        return size <= self._free

    @contextmanager
    def keeping(self, size: int) -> Iterator[None]:
        if not self.has_room_for(size):
            raise QueueLimitError("too many bytes are waiting")
        self._free -= size
        try:
            yield
        finally:
            self._free += size


class Body:
    def __init__(self, client: Downstream, request: Request) -> None:
        self.client = client
        # What has been read. Unless that is the whole, the rest is still with the client.
        self.pieces: list[bytes] = []
        self.is_whole = False
        self.length = request.length
        self.bytes_sent = 0
        # When an engine last got it, and how long it was seen in that engine's own queue.
        self.placed_at: float | None = None
        self.waited_in_engine = 0.0
        # Not the request itself: a cancelled upload keeps us until the next garbage collection.
        self._is_socket = request.is_socket
        self._kept = ExitStack()

    @classmethod
    def of(cls, client: Downstream, request: Request, data: bytes) -> "Body":
        """One of our own making, sent on a client's behalf."""
        body = cls(client, request)
        body.replace(data)
        return body

    def replace(self, data: bytes) -> None:
        self.pieces, self.is_whole, self.length = [data], True, len(data)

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

    @contextmanager
    def answering(self, request: Request) -> Iterator[None]:
        """An error is reported inside, so that whoever counts the request sees its status."""
        self.client.invite_body(request)
        try:
            yield
        except HttpError as error:
            self.client.report(error)
        finally:
            self.forget()

    async def keep(self, budget: KeptBytes, can_go_now: Callable[[], bool]) -> None:
        """What is kept of a large body counts against the budget until `forget`."""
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
                    await self._count(budget, len(self.pieces[-1]))
                except QueueLimitError:
                    if not can_go_now():
                        raise
                    # An engine has room, so it is better tried once than not at all.
                    return
        if kept:
            self.pieces.append(bytes(kept))
        self.is_whole, self.length = True, size

    def forget(self) -> None:
        self.pieces = []
        self._kept.close()
        self.client.note_kept(0)

    async def _count(self, budget: KeptBytes, size: int) -> None:
        if not budget.has_room_for(size) and self.client.refuse_stalled_uploads(SMALL_BYTES):
            # Their tasks give the bytes back.
            await asyncio.sleep(0)
        self._kept.enter_context(budget.keeping(size))
