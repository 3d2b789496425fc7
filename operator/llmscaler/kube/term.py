"""The client of a leader. It sees to it that no write outlives the leader's term."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from prometheus_client import Counter

from llmscaler.api.base import Json
from llmscaler.kube.client import Kube, KubeError

WRITES = Counter(
    "llmscaler_api_writes", "The leader's writes, by outcome.", ["outcome"], registry=None
)
_DONE, _STALE, _REFUSED, _UNANSWERED = map(
    WRITES.labels, ("done", "stale", "refused", "unanswered")
)


class Term(Kube):
    def __init__(self, kube: Kube, ends_at: float) -> None:
        super().__init__(kube._api, kube._access, kube.namespace)
        self.ends_at = ends_at
        self._writes: set[asyncio.Task[Json]] = set()
        self._in_doubt_until = 0.0

    @property
    def seconds_left(self) -> float:
        # Not the event loop's clock, which stands still while a callback runs.
        return self.ends_at - time.monotonic()

    async def end(self, patience: float) -> bool:
        """Whether every write is accounted for, so that none can land after this."""
        self.ends_at = 0
        if self._writes:
            await asyncio.wait(self._writes, timeout=patience)
        abandoned = [write for write in self._writes if write.cancel()]
        return not abandoned and time.monotonic() > self._in_doubt_until

    async def _request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        content_type: str = "application/json",
        query: Json | None = None,
    ) -> Json:
        if method == "GET":
            return await super()._request(method, path, body, content_type, query)
        # A process that was frozen runs on for a moment before any timer tells it.
        if (left := self.seconds_left) <= 0:
            raise KubeError(f"{method} {path} was not sent: this replica no longer leads")
        # The API server then gives up in time by itself, even if it never hears us hang up.
        query = {**(query or {}), "timeout": f"{left:f}s"}
        request = super()._request(method, path, body, content_type, query)
        write = asyncio.create_task(self._account_for(request, self.ends_at))
        self._writes.add(write)
        write.add_done_callback(self._forget)
        # Cancelling the caller would not stop the write, only our learning of its fate.
        return await asyncio.shield(write)

    def _forget(self, write: asyncio.Task[Json]) -> None:
        self._writes.discard(write)
        # Its caller may be gone, and asyncio would log a failure that nobody has asked for.
        if not write.cancelled():
            write.exception()

    async def _account_for(self, request: Coroutine[Any, Any, Json], expires_at: float) -> Json:
        try:
            answer = await request
        except KubeError as error:
            if error.status is None:
                self._in_doubt_until = max(self._in_doubt_until, expires_at)
            (_STALE if error.stale else _REFUSED if error.status else _UNANSWERED).inc()
            raise
        _DONE.inc()
        return answer
