"""The first process of an engine's container.

The sidecar copies this file to a shared volume and the engine's own Python runs it, so it uses
the standard library alone and no syntax newer than Python 3.9.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import re
import signal
import socket
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path

POLL_SECONDS = 0.2
SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGCHLD}
# In effect never. A resize rebalances the experts whatever this is.
EPLB_STEP_INTERVAL = 10**12


class StoppedError(Exception):
    """SIGTERM has arrived."""


class Children:
    """Starts and reaps processes. Signals are blocked and taken only while waiting."""

    def __init__(self) -> None:
        self._groups: list[int] = []
        self._statuses: dict[int, int] = {}
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)

    def start(self, command: list[str]) -> int:
        try:
            pid = os.posix_spawnp(
                command[0],
                command,
                os.environ,
                setpgroup=0,
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        except OSError as error:
            hint = " An elastic engine needs ray[default] in its image." * (command[0] == "ray")
            sys.exit(f"llmscaler: cannot run {command[0]}: {error.strerror}.{hint}")
        self._groups.append(pid)
        return pid

    def pause(self, seconds: float) -> None:
        taken = signal.sigtimedwait(SIGNALS, max(seconds, 0))
        # As PID 1 we inherit every orphan, and must reap those too.
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(ended[1])
                self._statuses[ended[0]] = code if code >= 0 else 128 - code
        if taken and taken.si_signo != signal.SIGCHLD:
            raise StoppedError

    def wait(self, *pids: int) -> int:
        """The exit status of the first of these to end."""
        while not (ended := [pid for pid in pids if self.has_ended(pid)]):
            self.pause(60)
        return self._statuses[ended[0]]

    def has_ended(self, pid: int) -> bool:
        return pid in self._statuses

    def until(self, condition: Callable[[], bool], what: str) -> None:
        log(f"waiting for {what}")
        while not condition():
            self.pause(POLL_SECONDS)

    def stop(self, pid: int, seconds: float) -> None:
        # The main process only: a signal to its group kills vLLM's workers under it.
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + seconds
        while pid not in self._statuses and time.monotonic() < deadline:
            with contextlib.suppress(StoppedError):
                self.pause(deadline - time.monotonic())
        if pid not in self._statuses:
            log(f"the engine did not exit within {seconds:g} s; killing it")

    def kill_all(self) -> None:
        """Whatever has left these groups ends with the container, when we exit."""
        for group in self._groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)


def log(message: str) -> None:
    print(f"llmscaler: {message}", file=sys.stderr, flush=True)


def accepts(address: str) -> bool:
    parts = urllib.parse.urlsplit(f"//{address}")
    try:
        socket.create_connection((parts.hostname, parts.port or 0), timeout=1).close()
    except OSError:
        return False
    return True


def gpus_in_ray(dashboard: str) -> float:
    request = urllib.request.Request(
        f"{dashboard}/api/v0/nodes?limit=10000",
        headers={"Authorization": f"Bearer {os.environ.get('RAY_AUTH_TOKEN', '')}"},
    )
    # The engine's container may have a proxy set, for downloads.
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(request, timeout=2) as reply:
            nodes = json.load(reply)["data"]["result"]["result"]
        return float(
            sum(n["resources_total"].get("GPU", 0) for n in nodes if n["state"] == "ALIVE")
        )
    except urllib.error.HTTPError as error:
        if error.code in (401, 403):
            sys.exit(f"llmscaler: Ray refuses our token ({error.code}). Was RAY_AUTH_MODE changed?")
        return 0
    except (OSError, ValueError, LookupError, TypeError):
        return 0


def is_older(package: str, release: str) -> bool:
    """False where the installed release is unknown, as that of a build from untagged source is."""
    try:
        found = re.match(r"(\d+)\.(\d+)\.\d", importlib.metadata.version(package))
    except importlib.metadata.PackageNotFoundError:
        return False
    return bool(found and [*map(int, found.groups())] < [*map(int, release.split("."))])


def understood(command: list[str], newer_flags: dict[str, list[str]]) -> list[str]:
    """The operator cannot know which release an image holds."""
    unknown = {flag for flag, since in newer_flags.items() if is_older(*since)}
    if unknown:
        log(f"this release is too old for {', '.join(sorted(unknown))}; going without")
    known = [word for word in command if word.partition("=")[0] not in unknown]
    if "--enable-elastic-ep" in known and "--eplb-config.use_async" not in unknown:
        return known + eplb_fallback(known)
    return known


def eplb_fallback(command: list[str]) -> list[str]:
    """Flags for an elastic vLLM that cannot rebalance its experts in the background.

    It would refuse to start. And a rebalancing that blocks stalls every request, so none is due.
    """
    flag, given = "--eplb-config", {}
    for word, following in zip(command, [*command[1:], ""]):
        name, equals, value = word.partition("=")
        stem, _, key = name.partition(".")
        if name == "--config" and configures_eplb(Path(value if equals else following)):
            return []
        if stem.startswith("--ep") and "--eplb-config".startswith(stem.replace("_", "-")):
            if not key:
                # A dotted flag would replace the whole of this JSON.
                return []
            # vLLM merges dotted flags only if they are cut short alike.
            flag, given[key] = stem, value if equals else following
    # As vLLM decides it: by finding the package, without importing it.
    has_nixl = any(importlib.util.find_spec(name) for name in ("nixl", "nixl_rocm"))
    if "use_async" in given or (has_nixl and "nccl" not in given.get("communicator", "")):
        return []
    ours = {"use_async": "false", "step_interval": EPLB_STEP_INTERVAL}
    added = [f"{flag}.{key}={value}" for key, value in ours.items() if key not in given]
    log(f"experts are rebalanced in the background only over NIXL; adding {' '.join(added)}")
    return added


def configures_eplb(config: Path) -> bool:
    try:
        return bool(re.search(rb"^[^#\n]*eplb.config", config.read_bytes(), re.MULTILINE))
    except OSError:
        return False


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Start an engine, and end it on time.")
    parser.add_argument("--stop-seconds", type=float, required=True)
    parser.add_argument("--serves-on", help="the address that the engine opens once it is loaded")
    parser.add_argument("--await-address", help="wait until this address accepts connections")
    parser.add_argument("--first", type=json.loads, help="a command to run to its end, as JSON")
    parser.add_argument("--beside", type=json.loads, help="a frontend to run as well, as JSON")
    parser.add_argument("--ray-dashboard")
    parser.add_argument("--await-gpus", type=int, help="wait until Ray has this many GPUs")
    parser.add_argument("--newer-flags", type=json.loads, default={}, help="flag: [package, since]")
    parser.add_argument("command", nargs="+")
    return parser.parse_args()


def run(options: argparse.Namespace, children: Children) -> int:
    if options.await_address:
        children.until(lambda: accepts(options.await_address), options.await_address)
    if options.first and (code := children.wait(children.start(options.first))):
        log(f"{options.first[0]} exited with status {code}")
        return code
    if options.await_gpus:
        children.until(
            lambda: gpus_in_ray(options.ray_dashboard) >= options.await_gpus,
            f"{options.await_gpus} GPUs to join Ray",
        )
    engine = children.start(understood(options.command, options.newer_flags))
    beside = [children.start(options.beside)] if options.beside else []
    try:
        code = children.wait(engine, *beside)
    except StoppedError:
        # An engine that is still loading has nothing to finish, and may ignore the signal.
        if not options.serves_on or accepts(options.serves_on):
            children.stop(engine, options.stop_seconds)
        raise
    if children.has_ended(engine):
        return code
    children.stop(engine, options.stop_seconds)
    log(f"the frontend exited with status {code}")
    return code or 1


def main() -> int:
    options = parse_arguments()
    children = Children()
    try:
        return run(options, children)
    except StoppedError:
        return 0
    finally:
        children.kill_all()


if __name__ == "__main__":
    sys.exit(main())
