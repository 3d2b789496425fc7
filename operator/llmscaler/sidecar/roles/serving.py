"""A pod that takes requests: how it drains, on the operator's word or on the kubelet's."""

import asyncio
import logging
import math
import time

from llmscaler.api.load import Departure
from llmscaler.api.sidecar import Intent, SidecarConfig, SidecarState
from llmscaler.api.spec import Drain as DrainSpec
from llmscaler.common.tasks import until
from llmscaler.protocol.drain import drain_deadline, linger_deadline, may_linger, move_deadline
from llmscaler.sidecar.pod import OperatorConnection
from llmscaler.sidecar.proxy.tracker import RequestTracker
from llmscaler.sidecar.roles.base import LAUNCHER_START_SECONDS

log = logging.getLogger(__name__)

# Long enough for every kube-proxy to drop the endpoint, and for a keep-alive client whose response
# began before the drain to come back and be told to reconnect.
QUIET_SECONDS = 2.0
# Once every client has hung up, only one that is sent to this pod by its address comes back.
RECONNECT_SECONDS = 0.5


class Drain:
    """The timers of a drain, on the monotonic clock."""

    def __init__(self, spec: DrainSpec, tracker: RequestTracker) -> None:
        self.spec = spec
        self.since: float | None = None
        # When the pod's grace period ends the drain.
        self.cutoff = math.inf
        # Since when only balancers are meant to call it.
        self.behind_since: float | None = None
        self._tracker = tracker
        self._unrouted_at = 0.0

    def set(self, *, draining: bool) -> None:
        if draining == (self.since is not None):
            return
        log.info("draining" if draining else "the drain was taken back")
        self.since = time.monotonic() if draining else None
        self._tracker.moving_clients = draining

    def restart_quiet_time(self) -> None:
        """Silence counts only from when the pod left the Service."""
        self._unrouted_at = time.monotonic()

    @property
    def has_time_to_linger(self) -> bool:
        if (since := self.since) is None:
            return False
        return time.monotonic() < linger_deadline(self.spec, since, since, self.cutoff - since)

    @property
    def still_called(self) -> bool:
        half_time = (self.since or 0) + self.spec.total_seconds - self.spec.timeout_seconds / 2
        return self.timed_out and self._tracker.last_arrival > half_time

    @property
    def timed_out(self) -> bool:
        if self.since is None:
            return False
        return time.monotonic() >= drain_deadline(self.spec, self.since, self.cutoff)

    def departure(self, *, is_evicted: bool) -> Departure | None:
        if self.since is None:
            return None
        deadline = move_deadline(self.spec, self.since, self.cutoff, is_evicted=is_evicted)
        return Departure(cause="drain" if time.monotonic() < deadline else "deadline")

    @property
    def is_quiet(self) -> bool:
        tracker = self._tracker
        unrouted = max(self.since or 0, self._unrouted_at)
        if self.behind_since is not None and not tracker.called_directly:
            # A balancer's request that comes late is refused, and goes elsewhere.
            return time.monotonic() >= max(
                self.behind_since + max(QUIET_SECONDS, self.spec.deregistration_seconds),
                max(unrouted, tracker.last_active) + self.spec.min_seconds,
            )
        return time.monotonic() >= max(
            max(unrouted, tracker.last_arrival) + QUIET_SECONDS,
            tracker.last_active + (QUIET_SECONDS if tracker.has_clients else RECONNECT_SECONDS),
            max(unrouted, tracker.last_active) + self.spec.min_seconds,
            unrouted + self.spec.deregistration_seconds,
        )


class ServingRole:
    """A role with an engine overrides `_serves`, `_is_dead`, `_is_stuck` and `_has_work`."""

    def __init__(self, config: SidecarConfig, operator: OperatorConnection) -> None:
        self.tracker = RequestTracker(config.deployment)
        self.intent = Intent()
        self._drain = Drain(config.drain, self.tracker)
        self._operator = operator
        self._terminating = False
        self._lingered = self._has_hung_up = False
        self._cut = 0

    def apply(self, intent: Intent) -> None:
        if intent.draining and not self.intent.draining:
            self._drain.restart_quiet_time()
        if intent.settings:
            self._drain.spec = intent.settings.drain
        if intent.deadline:
            self._drain.cutoff = time.monotonic() + intent.deadline.timestamp() - time.time()
        if intent.behind_balancers != self.intent.behind_balancers:
            self._drain.behind_since = time.monotonic() if intent.behind_balancers else None
        self.intent, self.tracker.timing.target = intent, intent.target
        self._drain.set(draining=intent.draining or self._terminating)

    def state(self) -> SidecarState:
        drained = self._drained()
        return SidecarState(
            intent=self.intent,
            serving=self._serves(),
            load=self.tracker.load,
            terminating=self._terminating,
            drained=drained,
            still_called=self._drain.still_called,
            cut=self._cut or (self.tracker.unfinished if drained else 0),
        )

    def ready(self) -> bool:
        # The gate has no effect on a terminating pod; only a failing probe turns traffic away.
        return self._serves() and (not self._terminating or self._lingering())

    async def pre_stop(self) -> None:
        self._terminating = True
        self._drain.set(draining=True)
        if not self._serves():
            await asyncio.sleep(LAUNCHER_START_SECONDS)
        await until(self._drained)
        # The engine is stopped next, so an operator that turns up now changes nothing.
        self._has_hung_up = True
        self._cut = self._cut or self.tracker.unfinished
        log.info("drained; %d requests cut", self._cut)
        self.tracker.close_connections()

    async def engine_exit(self) -> None:
        pass

    def _serves(self) -> bool:
        return True

    def _is_dead(self) -> bool:
        return False

    def _is_stuck(self) -> bool:
        """Whether waiting would save none of the open requests."""
        return self._is_dead()

    def _has_work(self) -> bool:
        return self.tracker.requests > 0

    def _drained(self) -> bool:
        lingered, self._lingered = self._lingered, self._lingering()
        if self._drain.since is None or self._lingered:
            return False
        if lingered:
            self._drain.restart_quiet_time()
        if self._drain.timed_out or self._is_stuck():
            return True
        return not self._has_work() and (not self._serves() or self._drain.is_quiet)

    def _lingering(self) -> bool:
        """Deleted by someone else, we may be all there is until a replacement serves."""
        return (
            self._terminating
            and not self._has_hung_up
            and may_linger(self.intent, serving=self._serves(), dead=self._is_dead())
            and self._operator.is_around
            and self._drain.has_time_to_linger
        )
