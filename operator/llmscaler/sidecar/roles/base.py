"""What a sidecar is in charge of. The pod's life around it is the same for all of them."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from llmscaler.api.sidecar import Intent, SidecarState
from llmscaler.sidecar.load_feed import LoadFeed
from llmscaler.sidecar.metrics import Readings

# An engine that does not work yet may have only just been started. Its launcher, as PID 1, would
# drop a SIGTERM that came before Python had loaded it.
LAUNCHER_START_SECONDS = 2


class Role(Protocol):
    # None if it takes no requests.
    load_feed: LoadFeed | None

    def running(self) -> AbstractAsyncContextManager[None]: ...

    def apply(self, intent: Intent) -> None: ...

    def state(self) -> SidecarState: ...

    def metrics(self) -> Readings: ...

    def ready(self) -> bool: ...

    async def pre_stop(self) -> None:
        """Return once the engine's container can be stopped with nothing lost."""

    async def engine_exit(self) -> None:
        """Called at our own SIGTERM. Return once the engine has gone, as far as can be told."""
