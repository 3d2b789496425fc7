"""A streamed reply that can be continued: the responses that it is being read from."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress

from llmscaler.protocol.moving.seam import Seam
from llmscaler.protocol.moving.transcript import Stream, Transcript
from llmscaler.sidecar.balancer.calls import Calls
from llmscaler.sidecar.balancer.continuation import Continuation
from llmscaler.sidecar.http.downstream import Downstream
from llmscaler.sidecar.http.messages import HttpError
from llmscaler.sidecar.proxy.relay import Relay
from llmscaler.sidecar.proxy.upstream import Pool, Upstream


class Reply:
    def __init__(
        self, transcript: Transcript, client: Downstream, pool: Pool, relay: Relay
    ) -> None:
        self.transcript = transcript
        self.has_failed = False
        self._client = client
        self._pool = pool
        self._relay = relay
        # After a move, one for each choice.
        self._sources: dict[Upstream, Stream] = {}

    @property
    def is_whole(self) -> bool:
        return all(stream.is_whole for stream in self._sources.values())

    @property
    def is_broken(self) -> bool:
        return any(stream.is_broken for stream in self._sources.values())

    @property
    def is_ever_sure(self) -> bool:
        return all(seam.is_ever_sure for seam in self._seams)

    @property
    def is_sure(self) -> bool:
        """Whether it is known to be at a point from which it can be continued."""
        return self.transcript.can_continue and all(seam.is_sure for seam in self._seams)

    @property
    def _seams(self) -> list[Seam]:
        transcript = self.transcript
        return [Seam(transcript.original, each) for each in transcript.open_choices.values()]

    def begin(self, upstream: Upstream) -> None:
        self._sources[upstream] = Stream(self.transcript)
        self._relay.head(upstream, self._client, None)

    async def relay(self, on_break: Callable[[], None]) -> None:
        """It can be cancelled, and called again, at no loss."""
        if len(self._sources) == 1:
            await self._read(*next(iter(self._sources.items())), on_break)
            return
        async with asyncio.TaskGroup() as group:
            for upstream, stream in self._sources.items():
                group.create_task(self._read(upstream, stream, on_break))

    async def continue_at(self, calls: Calls) -> None:
        """If this fails, all is as it was."""
        transcript = self.transcript
        if not transcript.envelope:
            upstream = await calls.generate(transcript.original.again())
            self.close()
            self._sources[upstream] = Stream(transcript)
            return
        continuations = [Continuation(transcript, n, calls) for n in transcript.open_choices]
        with ExitStack() as unused:
            for continuation in continuations:
                unused.callback(continuation.close)
                await continuation.prepare()
            unused.pop_all()
        self.close()
        for continuation in continuations:
            stream, opening = continuation.commit()
            if opening:
                self._client.send(opening)
            if continuation.upstream:
                self._sources[continuation.upstream] = stream

    async def finish(self) -> None:
        self._client.send(self.transcript.ending())
        await self._client.finish()

    def close(self) -> None:
        while self._sources:
            upstream, stream = self._sources.popitem()
            self.has_failed |= stream.has_failed
            self._pool.give_back(upstream)

    async def _read(self, upstream: Upstream, stream: Stream, on_break: Callable[[], None]) -> None:
        client, fairness = self._client, self._relay.fairness

        def deliver(piece: bytes) -> None:
            if whole := stream.feed(piece):
                client.send(whole)
            if stream.is_broken:
                on_break()
            fairness.note_read(upstream.transport)

        with suppress(HttpError):
            if not stream.is_broken:
                await upstream.relay(client, deliver)
        if not stream.is_whole:
            stream.is_broken = True
            on_break()
