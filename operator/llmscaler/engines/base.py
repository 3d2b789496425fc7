"""What llmscaler needs to know about an inference server."""

import re
from dataclasses import dataclass
from typing import Protocol

import httpx

from llmscaler.api.spec import Revision

# The kubelet expands this in commands and variables.
POD_IP = "$(POD_IP)"


class EngineError(Exception):
    """The engine did not do what was asked."""


class ResizeRefusedError(EngineError):
    """The engine rejected a size and is unchanged."""


@dataclass(frozen=True)
class Gauges:
    """None is unknown, never zero."""

    waiting: int | None = None
    kv_cache: float | None = None
    # Changes whenever the engine does any work.
    tokens: float | None = None


class Engine(Protocol):
    default_image: str
    api_key_env: str
    # Paths that clients may reach. Everything else, admin routes above all, is hidden.
    inference_paths: re.Pattern[str]
    # Those among them that run the model without asking for the API key.
    unguarded_paths: re.Pattern[str]
    # Also reachable, but neither demand nor a reason to delay a drain.
    passive_paths: re.Pattern[str]

    def command(self, revision: Revision) -> list[str]:
        """The command that serves the model on loopback."""

    def env(self, revision: Revision) -> dict[str, str]: ...

    def served_model(self, revision: Revision) -> str:
        """The name that clients ask for."""

    def gauges(self, metrics: str, ranks: int | None) -> Gauges:
        """Read the engine's /metrics page."""

    async def resize(self, client: httpx.AsyncClient, ranks: int) -> None:
        """Change the data-parallel size, and return when that is done."""

    def turned_away_by_resize(self, body: bytes) -> bool:
        """Whether this 503 means that the request was not started and may be sent again."""
