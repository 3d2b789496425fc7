"""What can go wrong with a test cluster."""

from collections.abc import Sequence


class ClusterError(Exception):
    """A step failed. The message is complete enough to show without a traceback."""


class ClusterUnavailableError(ClusterError):
    """This machine can run neither kind of cluster."""

    def __init__(self, missing: Sequence[str]) -> None:
        super().__init__("\n  ".join(["no cluster can run on this machine:", *missing]))
