"""Leader election, and a client whose writes cannot outlive the Lease.

The client library's own election leaves two leaders when requests hang.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Any

from prometheus_client import Counter

from llmscaler.api.base import Json
from llmscaler.common.tasks import in_background
from llmscaler.kube.client import Kube, KubeError, or_none
from llmscaler.kube.kinds import LEASES

log = logging.getLogger(__name__)

# The leader stops well before a standby, counting on its own clock, may begin.
DURATION_SECONDS = 15
RENEW_WITHIN_SECONDS = 10
RENEW_EVERY_SECONDS = 2
POLL_SECONDS = 0.25
# Short enough that one dead connection does not cost the Lease.
ATTEMPT_SECONDS = 4

WRITES = Counter(
    "llmscaler_api_writes", "The leader's writes, by outcome.", ["outcome"], registry=None
)
_DONE, _STALE, _REFUSED, _UNANSWERED = map(
    WRITES.labels, ("done", "stale", "refused", "unanswered")
)


class FencedClient(Kube):
    """Writes only until `ends_at`, which each renewal of the Lease moves on."""

    def __init__(self, kube: Kube, ends_at: float) -> None:
        super().__init__(kube._api, kube._access, kube.namespace)
        self.ends_at = ends_at
        self._writes: set[asyncio.Task[Json]] = set()
        self._may_land_until = 0.0

    @property
    def seconds_left(self) -> float:
        # Not the event loop's clock, which stands still while a callback runs.
        return self.ends_at - time.monotonic()

    async def end(self, wait_seconds: float) -> bool:
        """Whether every write is accounted for, so that none can land after this."""
        self.ends_at = 0
        if self._writes:
            await asyncio.wait(self._writes, timeout=wait_seconds)
        abandoned = [write for write in self._writes if write.cancel()]
        return not abandoned and time.monotonic() > self._may_land_until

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
        # Cancelling the caller would not stop the write, only our learning of its outcome.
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
                self._may_land_until = max(self._may_land_until, expires_at)
            (_STALE if error.stale else _REFUSED if error.status else _UNANSWERED).inc()
            raise
        _DONE.inc()
        return answer


class Lease:
    def __init__(self, kube: Kube, namespace: str, name: str, identity: str) -> None:
        self._kube = kube
        self._namespace = namespace
        self._name = name
        self._identity = identity

    @asynccontextmanager
    async def held(self, client: Kube) -> AsyncIterator[FencedClient]:
        """Wait to lead, and yield `client` fenced by the Lease.

        If the Lease is not renewed in time, the block ends with TimeoutError.
        """
        fenced = FencedClient(client, await self._acquire() + RENEW_WITHIN_SECONDS)
        log.info("leading as %s", self._identity)
        try:
            async with (
                asyncio.timeout(fenced.seconds_left) as expiry,
                in_background(self._keep_renewing(fenced, expiry)),
            ):
                yield fenced
        finally:
            # While a write may still land, the next leader must wait for the Lease to run out.
            if await fenced.end(wait_seconds=min(fenced.seconds_left, ATTEMPT_SECONDS)):
                await self._release()

    async def _acquire(self) -> float:
        last_seen, unchanged_since, ever_held = None, time.monotonic(), False
        while True:
            async with _attempt("take"):
                lease = await self._read()
                spec, now = lease["spec"], time.monotonic()
                if spec != last_seen:
                    last_seen, unchanged_since = spec, now
                holder = spec.get("holderIdentity")
                ever_held = ever_held or bool(holder)
                # A blank Lease where there was a holder was deleted, and the holder may not know.
                vacant = not holder and ("renewTime" in spec or not ever_held)
                if vacant or holder == self._identity or now - unchanged_since > DURATION_SECONDS:
                    await self._write(lease, self._identity)
                    return now
            await asyncio.sleep(POLL_SECONDS)

    async def _keep_renewing(self, fenced: FencedClient, expiry: asyncio.Timeout) -> None:
        while fenced.seconds_left > 0:
            await asyncio.sleep(RENEW_EVERY_SECONDS)
            began = time.monotonic()
            async with _attempt("renew"):
                lease = await self._read()
                if lease["spec"].get("holderIdentity") in (None, self._identity):
                    await self._write(lease, self._identity)
                    fenced.ends_at = began + RENEW_WITHIN_SECONDS
                else:
                    fenced.ends_at = began
            if not expiry.expired():
                expiry.reschedule(asyncio.get_running_loop().time() + fenced.seconds_left)

    async def _release(self) -> None:
        async with _attempt("release"):
            while (lease := await self._read())["spec"].get("holderIdentity") == self._identity:
                try:
                    await self._write(lease, None)
                    return
                except KubeError as error:
                    # Our last renewal can land between the read and the write.
                    if not error.stale:
                        raise

    async def _read(self) -> Json:
        if lease := await or_none(self._kube.get(LEASES, self._namespace, self._name)):
            return lease
        metadata = {"namespace": self._namespace, "name": self._name}
        return await self._kube.create(LEASES, {"metadata": metadata, "spec": {}})

    async def _write(self, lease: Json, holder: str | None) -> None:
        spec = {
            "holderIdentity": holder,
            "leaseDurationSeconds": DURATION_SECONDS,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        await self._kube.replace(LEASES, {**lease, "spec": spec})


@asynccontextmanager
async def _attempt(verb: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(ATTEMPT_SECONDS):
            yield
    except (KubeError, TimeoutError) as error:
        log.warning("cannot %s the Lease: %s", verb, str(error) or "no answer")
