"""Decides when a pod has nothing left to lose."""

import logging
import math
import time
from collections.abc import Callable

from llmscaler.api.spec import Drain as DrainSpec
from llmscaler.sidecar.traffic import Traffic

log = logging.getLogger(__name__)

# Long enough for every kube-proxy to drop the endpoint, and for a keep-alive client whose reply
# began before the drain to come back and be told to reconnect.
QUIET_SECONDS = 2.0
# Once every client has hung up, only one that is sent to this pod by its address comes back.
RECONNECT_SECONDS = 0.5


class Drain:
    def __init__(
        self,
        spec: DrainSpec,
        traffic: Traffic,
        serving: Callable[[], bool],
        frozen: Callable[[], bool],
        hopeless: Callable[[], int] = lambda: 0,
        engine_is_idle: Callable[[], bool] = lambda: True,
    ) -> None:
        self.spec = spec
        # When the pod's grace period ends the drain, on the monotonic clock.
        self.deadline = math.inf
        self._traffic = traffic
        self._serving = serving
        self._frozen = frozen
        # How many of the open requests will never be answered.
        self._hopeless = hopeless
        # It can go on working after it has answered.
        self._engine_is_idle = engine_is_idle
        self._since: float | None = None
        self._unrouted_at = 0.0

    def set(self, *, draining: bool) -> None:
        if draining == (self._since is not None):
            return
        log.info("draining" if draining else "the drain was taken back")
        self._since = time.monotonic() if draining else None
        self._traffic.moving_clients = draining

    def restart_quiet_time(self) -> None:
        """Silence counts only from when the pod left the Service."""
        self._unrouted_at = time.monotonic()

    @property
    def share_used(self) -> float:
        elapsed = 0 if self._since is None else time.monotonic() - self._since
        return elapsed / self.spec.timeout_seconds

    @property
    def still_called(self) -> bool:
        half_time = (self._since or 0) + self.spec.total_seconds - self.spec.timeout_seconds / 2
        return self.timed_out and self._traffic.last_arrival > half_time

    @property
    def timed_out(self) -> bool:
        if self._since is None:
            return False
        return time.monotonic() >= min(self._since + self.spec.total_seconds, self.deadline)

    @property
    def done(self) -> bool:
        if self._since is None:
            return False
        # What is open on a frozen engine will never finish.
        if self.timed_out or self._frozen():
            return True
        if self._traffic.requests > self._hopeless() or not self._engine_is_idle():
            return False
        return not self._serving() or time.monotonic() >= self._quiet_ends(self._since)

    def _quiet_ends(self, since: float) -> float:
        traffic = self._traffic
        unrouted = max(since, self._unrouted_at)
        return max(
            max(unrouted, traffic.last_arrival) + QUIET_SECONDS,
            traffic.last_active + (QUIET_SECONDS if traffic.has_clients else RECONNECT_SECONDS),
            max(unrouted, traffic.last_active) + self.spec.min_seconds,
            unrouted + self.spec.deregistration_seconds,
        )
