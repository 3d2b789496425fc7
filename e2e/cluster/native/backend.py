"""The cluster as seen from the host: one `unshare` process with everything else beneath it."""

import logging
import os
import shutil
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from e2e.cluster.cache import CACHE, KUBECONFIG, PROJECT, STATE
from e2e.cluster.errors import ClusterError
from e2e.cluster.native import buildah, cgroups, layout
from e2e.cluster.native.boot_node import PRIVATE_FOLDERS
from e2e.cluster.native.node import Node, all_nodes
from e2e.cluster.processes import Daemons, succeeds
from e2e.cluster.steps import concurrently, wait_until
from e2e.cluster.tools import tools

log = logging.getLogger(__name__)

_UNSHARE = ("unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child")
_PID = STATE / "pid"
_BOOTED = STATE / "booted"


class Native:
    name = "native"

    def missing(self) -> list[str]:
        if sys.platform != "linux":
            return ["Linux"]
        if os.geteuid() != 0:
            return ["root"]
        hierarchies = cgroups.hierarchies()
        needs = {
            "apt-get (Debian or Ubuntu)": shutil.which("apt-get"),
            "the right to make namespaces (`unshare` fails)": succeeds(*_UNSHARE, "true"),
            f"writable cgroups in {cgroups.MOUNT}": (
                hierarchies and all(os.access(each, os.W_OK) for each in hierarchies)
            ),
            "XDG_CACHE_HOME and the checkout outside /run, /var/lib and /var/log": not any(
                path.is_relative_to(folder)
                for path in (CACHE, PROJECT)
                for folder in PRIVATE_FOLDERS
            ),
        }
        return [need for need, is_met in needs.items() if not is_met]

    def start(self, nodes: int) -> None:
        concurrently(tools, buildah.pause_image)
        # From here, where its processes can be seen.
        cgroups.empty_the_root()
        for number in range(1, nodes + 1):
            Node(number).folder.mkdir(parents=True)
        boot = (sys.executable, "-m", "e2e.cluster.native.boot", buildah.pause_image(), _BOOTED)
        daemons = Daemons(STATE / "logs")
        _PID.write_text(str(daemons.start("cluster", [*_UNSHARE, *boot], cwd=PROJECT)))
        daemons.wait_for("cluster", _BOOTED.exists, seconds=400)
        log.info("The nodes are ready")

    def is_running(self) -> bool:
        return _find_unshare() is not None

    def stop(self) -> None:
        if pid := _find_unshare():
            # Its child is process 1, whose end is reported only after that of all the others.
            for victim in _children(pid) or [pid]:
                with suppress(ProcessLookupError):
                    os.kill(victim, signal.SIGKILL)
            wait_until(lambda: not self.is_running(), "the cluster's processes to end", seconds=60)
        cgroups.remove_all()

    def command_prefix(self) -> list[str]:
        if (pid := _find_unshare()) is None:
            raise ClusterError(f"the cluster has stopped; its logs are in {STATE}")
        return ["nsenter", f"--target={pid}", "--net", "--"]

    def build_arguments(self) -> dict[str, str]:
        return {"BASE": buildah.base_image()}

    def build(self, image: str, context: Path, arguments: Mapping[str, str]) -> None:
        buildah.build(image, context, arguments)

    def load(self, image: str) -> None:
        concurrently(*(partial(layout.load, image, node.containerd_socket) for node in all_nodes()))


def restart_api_server(pause_seconds: float) -> None:
    """Kill it, and start it again as it was."""
    [init] = _children(_find_unshare() or 0)
    commands = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in _children(init)}
    program = str(tools() / "kube-apiserver")
    [pid] = (pid for pid, command in commands.items() if command.startswith(program))
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: pid not in _children(init), "the API server to free its port", seconds=30)
    time.sleep(pause_seconds)
    inside = ("nsenter", f"--target={init}", "--net", "--mount", "--pid", "--", "setsid", "--fork")
    daemons = Daemons(STATE / "logs")
    daemons.start("kube-apiserver", [*inside, *commands[pid].rstrip("\0").split("\0")])
    ready = (tools() / "kubectl", f"--kubeconfig={KUBECONFIG}", "get", "--raw=/readyz")
    wait_until(partial(succeeds, *ready), "the API server to come back", seconds=120)
    daemons.kill()


def _find_unshare() -> int | None:
    """The recorded process, unless it has ended or its number now belongs to another."""
    with suppress(FileNotFoundError, ProcessLookupError, ValueError):
        pid = int(_PID.read_text())
        if bytes(_BOOTED) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
            return pid
    return None


def _children(parent: int) -> list[int]:
    children = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(FileNotFoundError, ProcessLookupError):
            if f"\nPPid:\t{parent}\n".encode() in status.read_bytes():
                children.append(int(status.parent.name))
    return children
