"""The folder that every checkout on this machine shares, and locks on its contents."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from e2e.cluster.steps import wait_until

PROJECT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "llmscaler"
# All that belongs to the running cluster, and goes with it.
STATE = CACHE / "cluster"
KUBECONFIG = STATE / "kubeconfig"


def fingerprint(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]


@contextmanager
def lock(name: str) -> Iterator[None]:
    """Exclude other threads and processes. A holder that dies lets go."""
    path = CACHE / "locks" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:

        def acquire() -> bool:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True

        wait_until(acquire, f"another process to release {path}", seconds=3600)
        yield
