"""Leader election. The client library's own leaves two leaders when requests hang."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from http import HTTPStatus

from llmscaler.api.base import Json
from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.kinds import LEASES
from llmscaler.tasks import in_background

log = logging.getLogger(__name__)

# The leader stops well before a standby, counting on its own clock, may begin.
DURATION_SECONDS = 15
RENEW_WITHIN_SECONDS = 10
RENEW_EVERY_SECONDS = 2
LOOK_EVERY_SECONDS = 1


class Lease:
    def __init__(self, kube: Kube, namespace: str, name: str, identity: str) -> None:
        self._kube = kube
        self._namespace = namespace
        self._name = name
        self._identity = identity

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Wait to lead. If the Lease is not renewed in time, the block ends with TimeoutError."""
        acquired_at = await self._acquire()
        log.info("leading as %s", self._identity)
        try:
            async with (
                asyncio.timeout_at(acquired_at + RENEW_WITHIN_SECONDS) as term,
                in_background(self._renew(term)),
            ):
                yield
        except asyncio.CancelledError:
            await self._release()
            raise

    async def _acquire(self) -> float:
        clock = asyncio.get_running_loop().time
        last_seen, unchanged_since = None, clock()
        while True:
            try:
                lease = await self._read()
                if lease["spec"] != last_seen:
                    last_seen, unchanged_since = lease["spec"], clock()
                vacant = lease["spec"].get("holderIdentity") in (None, "", self._identity)
                if vacant or clock() - unchanged_since > DURATION_SECONDS:
                    began = clock()
                    await self._write(lease, self._identity)
                    return began
            except KubeError as error:
                log.warning("cannot take the Lease: %s", error)
            await asyncio.sleep(LOOK_EVERY_SECONDS)

    async def _renew(self, term: asyncio.Timeout) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            await asyncio.sleep(RENEW_EVERY_SECONDS)
            began = clock()
            try:
                lease = await self._read()
                if lease["spec"].get("holderIdentity") not in (None, self._identity):
                    term.reschedule(began)
                    return
                await self._write(lease, self._identity)
                term.reschedule(began + RENEW_WITHIN_SECONDS)
            except KubeError as error:
                log.warning("cannot renew the Lease: %s", error)

    async def _release(self) -> None:
        with contextlib.suppress(KubeError, TimeoutError):
            async with asyncio.timeout(2):
                lease = await self._read()
                if lease["spec"].get("holderIdentity") == self._identity:
                    await self._write(lease, None)

    async def _read(self) -> Json:
        try:
            return await self._kube.get(LEASES, self._namespace, self._name)
        except KubeError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        metadata = {"namespace": self._namespace, "name": self._name}
        return await self._kube.create(LEASES, {"metadata": metadata, "spec": {}})

    async def _write(self, lease: Json, holder: str | None) -> None:
        spec = {
            "holderIdentity": holder,
            "leaseDurationSeconds": DURATION_SECONDS,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        await self._kube.replace(LEASES, {**lease, "spec": spec})
