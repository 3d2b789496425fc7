"""What the sidecar costs a stream, beside no proxy, nginx and HAProxy."""

import json
import sys

from e2e.bench.sidecar.programs import programs
from e2e.cluster.cache import PROJECT
from e2e.cluster.processes import run


def measure() -> dict[str, dict[str, float]]:
    """One repeat: the value of each measure for each contender. See `rounds` for the measures."""
    # The sidecar's ports are fixed, so all runs in a network of its own, with only loopback.
    output = run(
        *("unshare", "--net", "--map-root-user"),
        *(sys.executable, "-m", "e2e.bench.sidecar.rounds", programs()),
        env={"PYTHONPATH": str(PROJECT)},
    )
    results: dict[str, dict[str, float]] = json.loads(output)
    return results
