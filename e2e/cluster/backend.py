"""What the test bed asks of a way to run a cluster."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol


class Backend(Protocol):
    name: str

    def missing(self) -> list[str]:
        """What this machine lacks, beyond what set-up can fetch."""

    def start(self, nodes: int) -> None:
        """Return once every node is Ready and the kubeconfig is written."""

    def is_running(self) -> bool: ...

    def stop(self) -> None:
        """Remove whatever `start` made, however far it got and however long ago."""

    def command_prefix(self) -> list[str]:
        """What to put before a command so that it reaches Service and pod addresses."""

    def build_arguments(self) -> dict[str, str]:
        """Build arguments that every Dockerfile gets."""

    def build(self, image: str, context: Path, arguments: Mapping[str, str]) -> None:
        """Build the Dockerfile in `context`, unless the image exists."""

    def load(self, image: str) -> None:
        """Give a built image to each node that lacks it."""
