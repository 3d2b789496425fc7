"""`python -m e2e.real [PYTEST ARGUMENT...]`: build the image, then run the tests in a cluster."""

import logging
import os
import sys
from pathlib import Path

from e2e.cluster.errors import ClusterError
from e2e.cluster.interrupts import Interrupted, raise_on_first_signal
from e2e.cluster.session import run_in_cluster
from e2e.real.build import IMAGE_VARIABLE, build_vllm_image


def main() -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    raise_on_first_signal()
    pytest = [sys.executable, "-m", "pytest", str(Path(__file__).parent), *sys.argv[1:]]
    try:
        os.environ[IMAGE_VARIABLE] = build_vllm_image()
        return run_in_cluster(pytest, nodes=1)
    except ClusterError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except Interrupted as interruption:
        return interruption.exit_status


if __name__ == "__main__":
    sys.exit(main())
