"""`python -m e2e.real [PYTEST ARGUMENT...]`: build what they need, then run the tests."""

import sys
from pathlib import Path

from e2e.cluster.command import run_and_exit
from e2e.cluster.session import run_in_cluster
from e2e.real.needs import build_for


def main() -> int:
    arguments = [str(Path(__file__).parent), *sys.argv[1:]]
    build_for(arguments)
    return run_in_cluster([sys.executable, "-m", "pytest", *arguments], nodes=1)


if __name__ == "__main__":
    run_and_exit(main)
