"""Passes an engine's response on to its client."""

from llmscaler.sidecar.http.connection import Deliver
from llmscaler.sidecar.http.downstream import Downstream
from llmscaler.sidecar.http.fairness import ReadFairness
from llmscaler.sidecar.proxy.tracker import RequestTracker
from llmscaler.sidecar.proxy.upstream import Upstream


class Relay:
    def __init__(self, tracker: RequestTracker) -> None:
        self.fairness = ReadFairness()
        self._tracker = tracker

    def head(self, upstream: Upstream, client: Downstream, length: int | None) -> None:
        response, last = upstream.response, self._tracker.moving_clients
        client.begin(response.status, response.end_to_end(), length, last=last)
        client.events = 0 if response.is_event_stream else None

    async def whole(
        self, upstream: Upstream, client: Downstream, deliver: Deliver | None = None
    ) -> None:
        def pass_on(piece: bytes) -> None:
            client.send(piece)
            self.fairness.note_read(upstream.transport)

        self.head(upstream, client, upstream.response.length)
        if client.takes_body(upstream.response.status):
            await upstream.relay(client, deliver or pass_on)
        await client.finish()
