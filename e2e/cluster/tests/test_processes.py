import os
import sys

import pytest

from e2e.cluster.errors import ClusterError
from e2e.cluster.processes import Daemons, run
from e2e.cluster.steps import concurrently, wait_until


def test_a_failed_step_kills_the_commands_of_the_others(tmp_path):
    pid_file = tmp_path / "pid"

    def sleep_in_a_nested_step():
        concurrently(lambda: run("sh", "-c", f"echo $$ > {pid_file}; exec sleep 600"))

    def fail_once_it_sleeps():
        wait_until(lambda: pid_file.exists() and pid_file.read_text(), "the sleeper", 30)
        run("sh", "-c", "echo no space left >&2; exit 3")

    with pytest.raises(ClusterError, match="status 3:\nno space left"):
        concurrently(sleep_in_a_nested_step, fail_once_it_sleeps)
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)


def test_a_wait_ends_with_the_log_of_the_daemon_that_died(tmp_path):
    daemons = Daemons(tmp_path)
    daemons.start("server", ["sleep", "600"])
    daemons.start("store", [sys.executable, "-c", "raise SystemExit('port taken')"])
    try:
        with pytest.raises(ClusterError, match=r"(?s)store exited.*port taken"):
            daemons.wait_for("server", lambda: False)
    finally:
        daemons.kill()
