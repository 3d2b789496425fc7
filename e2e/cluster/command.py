"""What the test bed's commands share: logging, signals and exit statuses."""

import logging
import sys
from collections.abc import Callable
from typing import NoReturn

from e2e.cluster.errors import ClusterError
from e2e.cluster.interrupts import Interrupted, raise_on_first_signal


def run_and_exit(main: Callable[[], int]) -> NoReturn:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    raise_on_first_signal()
    try:
        sys.exit(main())
    except ClusterError as error:
        sys.exit(f"error: {error}")
    except Interrupted as interruption:
        sys.exit(interruption.exit_status)
