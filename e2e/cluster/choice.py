"""Pick the way to run a cluster that this machine allows."""

from e2e.cluster.backend import Backend
from e2e.cluster.errors import ClusterUnavailableError
from e2e.cluster.record import BACKENDS, find_cluster


def missing() -> list[str]:
    """Why no cluster can be had here; empty if one can. Fetches and starts nothing."""
    reasons = []
    for backend in BACKENDS.values():
        if not (lacks := backend.missing()):
            return []
        reasons.append(f"a {backend.name} cluster needs {' and '.join(lacks)}")
    return reasons


def choose_backend() -> Backend:
    if cluster := find_cluster():
        return cluster.backend
    for backend in BACKENDS.values():
        if not backend.missing():
            return backend
    raise ClusterUnavailableError(missing())
