"""`python -m e2e.soak [PYTEST ARGUMENT...]`: run the chaos tests in a cluster."""

import sys
from pathlib import Path

from e2e.cluster.command import run_and_exit
from e2e.cluster.session import run_in_cluster


def main() -> int:
    pytest = [sys.executable, "-m", "pytest", "--quiet", str(Path(__file__).parent), *sys.argv[1:]]
    return run_in_cluster(pytest, nodes=2)


if __name__ == "__main__":
    run_and_exit(main)
