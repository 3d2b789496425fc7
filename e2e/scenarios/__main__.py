"""`python -m e2e.scenarios core|all`: run scenarios on a cluster, or say why there is none."""

import os
import sys

from e2e.cluster import choice, session
from e2e.cluster.command import run_and_exit
from e2e.cluster.tools import traefik

NODES = 2


def main() -> int:
    if missing := choice.missing():
        print(f"The scenarios did not run: {'; '.join(missing)}.", file=sys.stderr)
        return 1 if os.environ.get("CI") == "true" else 0
    if sys.argv[1] == "all":
        # The cluster reaches no network.
        traefik()
    return session.run_in_cluster(
        [sys.executable, "-m", "e2e.scenarios.rounds", sys.argv[1]], NODES
    )


if __name__ == "__main__":
    run_and_exit(main)
