"""What is written down about the cluster once it has started."""

import json
from dataclasses import asdict, dataclass, field

from e2e.cluster.backend import Backend
from e2e.cluster.cache import STATE
from e2e.cluster.errors import ClusterError
from e2e.cluster.kind import Kind
from e2e.cluster.native.backend import Native

# In order of preference.
BACKENDS: dict[str, Backend] = {Kind.name: Kind(), Native.name: Native()}
_RECORD = STATE / "record.json"


@dataclass(frozen=True)
class Record:
    backend_name: str
    nodes: int
    # Variables for the commands that run in the cluster.
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.backend_name]

    def save(self) -> None:
        draft = _RECORD.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(_RECORD)


def find_cluster() -> Record | None:
    """The running cluster. A record that outlived its cluster does not count."""
    try:
        record = Record(**json.loads(_RECORD.read_text()))
    except FileNotFoundError:
        return None
    return record if record.backend.is_running() else None


def require_cluster() -> Record:
    if cluster := find_cluster():
        return cluster
    raise ClusterError("no cluster is up; start one with `make up`")
