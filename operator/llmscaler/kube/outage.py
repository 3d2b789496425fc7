"""Notices that the API server has been away, which leaves its other clients behind for a time."""

import asyncio
import time
from http import HTTPStatus

from llmscaler.kube.client import Kube, KubeError

POLL_SECONDS = 1
# Kubernetes' own clients reconnect with a doubling wait, of up to 30 s and as much again in jitter.
MIN_GRACE_SECONDS = 15
MAX_GRACE_SECONDS = 60


class OutageMonitor:
    def __init__(self) -> None:
        self._over_at = float("-inf")

    @property
    def in_grace_period(self) -> bool:
        """Whether kube-proxy may still be routing by what it knew before."""
        return time.monotonic() < self._over_at

    async def keep_watching(self, kube: Kube) -> None:
        last_answer = time.monotonic()
        while True:
            try:
                await kube.read("/version")
                last_answer = time.monotonic()
            except KubeError as error:
                if error.status == HTTPStatus.TOO_MANY_REQUESTS:
                    last_answer = time.monotonic()
                    await asyncio.sleep(max(error.retry_after, POLL_SECONDS))
                    continue
                away = time.monotonic() - last_answer
                grace = min(MIN_GRACE_SECONDS + 3 * away, MAX_GRACE_SECONDS)
                self._over_at = max(self._over_at, time.monotonic() + grace)
            await asyncio.sleep(POLL_SECONDS)
