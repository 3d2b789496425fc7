"""`python -m e2e.real [PYTEST ARGUMENT...]`: build the image, then run the tests in a cluster."""

import os
import sys
from pathlib import Path

from e2e.cluster.command import run_and_exit
from e2e.cluster.session import run_in_cluster
from e2e.real.build import IMAGE_VARIABLE, build_vllm_image


def main() -> int:
    os.environ[IMAGE_VARIABLE] = build_vllm_image()
    pytest = [sys.executable, "-m", "pytest", str(Path(__file__).parent), *sys.argv[1:]]
    return run_in_cluster(pytest, nodes=1)


if __name__ == "__main__":
    run_and_exit(main)
