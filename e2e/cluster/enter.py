"""The body of `e2e/in`: become a command that sees the cluster."""

import os
import shutil
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from e2e.cluster.cache import KUBECONFIG, PROJECT
from e2e.cluster.errors import ClusterError
from e2e.cluster.record import require_cluster
from e2e.cluster.tools import tools


def enter(command: Sequence[str]) -> NoReturn:
    cluster = require_cluster()
    path = os.pathsep.join([str(tools()), str(PROJECT / ".venv/bin"), os.environ["PATH"]])
    if not shutil.which(command[0], path=path):
        print(f"e2e/in: {command[0]}: command not found", file=sys.stderr)
        sys.exit(127)
    environment = {**os.environ, **cluster.environment, "KUBECONFIG": str(KUBECONFIG), "PATH": path}
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    whole = [*cluster.backend.command_prefix(), *command]
    os.execvpe(whole[0], whole, environment)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: e2e/in COMMAND...")
    try:
        enter(sys.argv[1:])
    except ClusterError as error:
        sys.exit(f"e2e/in: {error}")
