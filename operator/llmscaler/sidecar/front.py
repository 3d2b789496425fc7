"""A pod that takes requests: how it drains, on the operator's word or on the kubelet's."""

import asyncio
import logging
import time
from collections.abc import Callable

from llmscaler.api.sidecar import LINGER_SHARE, Intent, SidecarState
from llmscaler.api.spec import Drain as DrainSpec
from llmscaler.common.tasks import until
from llmscaler.sidecar.drain import Drain
from llmscaler.sidecar.duty import LAUNCHER_START_SECONDS
from llmscaler.sidecar.presence import OperatorPresence
from llmscaler.sidecar.traffic import Traffic

log = logging.getLogger(__name__)


class Front:
    def __init__(
        self,
        spec: DrainSpec,
        operator: OperatorPresence,
        serving: Callable[[], bool],
        frozen: Callable[[], bool] = lambda: False,
        hopeless: Callable[[], int] = lambda: 0,
        engine_is_idle: Callable[[], bool] = lambda: True,
    ) -> None:
        self.traffic = Traffic()
        self.intent = Intent()
        self._drain = Drain(spec, self.traffic, serving, frozen, hopeless, engine_is_idle)
        self._operator = operator
        self._serving = serving
        self._terminating = False
        self._cut = 0

    def obey(self, intent: Intent) -> None:
        if intent.draining and not self.intent.draining:
            self._drain.restart_quiet_time()
        if intent.settings:
            self._drain.spec = intent.settings.drain
        if intent.deadline:
            self._drain.deadline = time.monotonic() + intent.deadline.timestamp() - time.time()
        self.intent = intent
        self._drain.set(draining=intent.draining or self._terminating)

    def state(self) -> SidecarState:
        drained = self._drained()
        return SidecarState(
            intent=self.intent,
            serving=self._serving(),
            load=self.traffic.load,
            terminating=self._terminating,
            drained=drained,
            still_called=self._drain.still_called,
            cut=self._cut or (self.traffic.unfinished if drained else 0),
        )

    def ready(self) -> bool:
        # The gate has no effect on a terminating pod; only a failing probe turns traffic away.
        return self._serving() and (not self._terminating or self._lingering())

    async def pre_stop(self) -> None:
        self._terminating = True
        self._drain.set(draining=True)
        if not self._serving():
            await asyncio.sleep(LAUNCHER_START_SECONDS)
        await until(self._drained)
        self._cut = self._cut or self.traffic.unfinished
        log.info("drained; %d requests cut", self._cut)
        self.traffic.close_connections()

    async def engine_exit(self) -> None:
        pass

    def _drained(self) -> bool:
        return self._drain.done and not self._lingering()

    def _lingering(self) -> bool:
        """Deleted by someone else, we may be all there is until a replacement serves."""
        return (
            self._terminating
            and not self.intent.draining
            and self._serving()
            and self._operator.is_around
            and self._drain.share_used < LINGER_SHARE
            and not self._drain.timed_out
        )
