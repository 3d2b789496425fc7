"""`python -m e2e.scenarios core|all`: run scenarios on a cluster, or say why there is none."""

import logging
import os
import sys

from e2e.cluster import choice, session
from e2e.cluster.errors import ClusterError
from e2e.cluster.interrupts import Interrupted, raise_on_first_signal

NODES = 2


def main() -> int:
    if missing := choice.missing():
        print(f"The scenarios did not run: {'; '.join(missing)}.", file=sys.stderr)
        return 1 if os.environ.get("CI") == "true" else 0
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    raise_on_first_signal()
    try:
        return session.run_in_cluster(
            [sys.executable, "-m", "e2e.scenarios.rounds", sys.argv[1]], NODES
        )
    except ClusterError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except Interrupted as interruption:
        return interruption.exit_status


if __name__ == "__main__":
    sys.exit(main())
