"""What is around a sidecar: its pod, and the operator."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from llmscaler.api import names
from llmscaler.api.sidecar import SidecarConfig

# A wait outlasts a change of leader among the operators, but not an operator that is gone.
TAKEOVER_SECONDS = 20


@dataclass(frozen=True)
class PodEnv:
    pod_ip: str
    pod_uid: str
    # None is every address, which `kubectl port-forward` and dual-stack Services need.
    listen_on: str | None = None
    api_key: str | None = None
    runtime_token: str | None = None
    engine_url: str = f"http://127.0.0.1:{names.ENGINE_PORT}"
    # None is the runtime's own.
    runtime_url: str | None = None


def leader_ip(config: SidecarConfig) -> str:
    """Empty while the engine waits for its other pods."""
    path = config.leader_ip_path
    return Path(path).read_text() if path else config.leader_ip or ""


class OperatorConnection:
    """Whether an operator is watching. Without one, nobody would end a wait for its word."""

    def __init__(self) -> None:
        self._watchers = 0
        self._left_at = float("-inf")

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._watchers += 1
        try:
            yield
        finally:
            self._watchers -= 1
            self._left_at = time.monotonic()

    @property
    def is_around(self) -> bool:
        return self._watchers > 0 or time.monotonic() - self._left_at < TAKEOVER_SECONDS
