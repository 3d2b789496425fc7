"""Run one command in a cluster, and leave the machine as it was found."""

import logging
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from e2e.cluster.cache import PROJECT
from e2e.cluster.interrupts import Interrupted, uninterrupted
from e2e.cluster.lifecycle import down, up
from e2e.cluster.processes import signal_group

log = logging.getLogger(__name__)

CLEAN_UP_SECONDS = 60


def run_in_cluster(command: Sequence[str], nodes: int) -> int:
    """Return the command's exit status. A cluster that was already up stays up."""
    is_ours = up(nodes)
    try:
        return _run_to_the_end(command)
    finally:
        if is_ours:
            with uninterrupted():
                down()


def _run_to_the_end(command: Sequence[str]) -> int:
    # In a session of its own, the command gets a signal once, from us, whoever it was sent to.
    process = subprocess.Popen([PROJECT / "e2e/in", *command], start_new_session=True)
    try:
        status = process.wait()
    except Interrupted as interruption:
        signal_group(process.pid, interruption.number)
        log.info("Interrupted; the command has %d s to clean up", CLEAN_UP_SECONDS)
        with suppress(subprocess.TimeoutExpired):
            process.wait(CLEAN_UP_SECONDS)
        raise
    finally:
        signal_group(process.pid, signal.SIGKILL)
        process.wait()
    return status if status >= 0 else 128 - status
