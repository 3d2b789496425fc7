"""The first process of an engine's container.

The sidecar copies this file to a shared volume and the engine's own Python runs it, so it uses
the standard library alone and no syntax newer than Python 3.9.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import importlib.metadata
import importlib.util
import json
import os
import re
import select
import signal
import socket
import sys
import termios
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

POLL_SECONDS = 0.2
SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGCHLD}
# In effect never. A resize rebalances the experts whatever this is.
EPLB_STEP_INTERVAL = 10**12
# `ray start` has already waited for it once.
DASHBOARD_SECONDS = 120.0

TERMINATION_LOG = Path("/dev/termination-log")
# The kubelet keeps 4,096 bytes of it.
MAX_CAUSE_BYTES = 2000
MAX_LINE_BYTES = 8192
# An error that the engine outlived by this much did not end it.
CAUSE_SECONDS = 60.0
# How long a stuck container log may delay our exit.
FLUSH_SECONDS = 5.0

COLOUR = re.compile(r"\x1b\[[\d;]*m")
# What vLLM, Ray and PyTorch put before each line of a traceback. A warning's prefix is not here.
LOG_PREFIX = re.compile(
    r"(?:\([^()]*pid=[^()]*\) |\[rank\d+\]: ?|(?:ERROR|CRITICAL) [\d-]+ [\d:.,]+ \[[^\]]*\] ?)*"
)
# A traceback's last line, or argparse's.
ERROR_LINE = re.compile(r"[\w.]*(?:Error|Exception)(?::|$)|[\w.-]+(?: \w+)?: error: ")
POINTS_ABOVE = re.compile(r"(?:See|for|for the) root cause")
# What one process raises when another has died.
KNOCK_ON = re.compile(
    r"Connection (?:closed|reset) by|^(?:BrokenPipe|EOF|[\w.]*Cancelled)Error|^KeyError: '/"
)
SECRET_VARIABLE = re.compile(r"(?:KEY|TOKEN|SECRET|PASSWORD)$")

# Downloaded weights and compiled code: the variable that moves each, and where it usually is.
CACHES = {
    "HF_HOME": "~/.cache/huggingface",
    "VLLM_CACHE_ROOT": "~/.cache/vllm",
    "SGLANG_CACHE_DIR": "~/.cache/sglang",
    "FLASHINFER_WORKSPACE_BASE": "~/.cache/flashinfer",
    "TRITON_CACHE_DIR": "~/.triton",
}


class StoppedError(Exception):
    """SIGTERM has arrived."""


class LaunchError(Exception):
    """The engine cannot be started."""


class RootCause:
    """The error that ended the engine: the last one, unless that only follows from another."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._text = ""
        self._seen_at = 0.0
        self._is_knock_on = False
        self._is_settled = False

    @property
    def text(self) -> str:
        return self._text if time.monotonic() - self._seen_at < CAUSE_SECONDS else ""

    def offer(self, error: str) -> None:
        points_above = bool(POINTS_ABOVE.search(error))
        is_knock_on = points_above or bool(KNOCK_ON.search(error))
        with self._lock:
            has_cause = bool(self.text) and not self._is_knock_on
            if has_cause and (is_knock_on or self._is_settled):
                # Whatever comes after "see above" is raised while shutting down.
                self._is_settled |= points_above
                return
            self._text, self._seen_at = error, time.monotonic()
            self._is_knock_on, self._is_settled = is_knock_on, False


class ErrorScanner:
    """Finds the errors in one stream, and keeps no more of it than the start of a line."""

    def __init__(self, cause: RootCause) -> None:
        self._cause = cause
        self._partial = b""
        self._error = ""
        self._lines_to_come = 0
        self._ignores_next = False

    def feed(self, data: bytes) -> None:
        *lines, partial = (self._partial + data).replace(b"\r", b"\n").split(b"\n")
        self._partial = partial[:MAX_LINE_BYTES]
        for line in lines:
            if self._lines_to_come or b"rror" in line or b"Exception" in line:
                self._read(COLOUR.sub("", line[:MAX_LINE_BYTES].decode(errors="replace")))

    def _read(self, line: str) -> None:
        line = LOG_PREFIX.sub("", line, count=1).rstrip()
        if line.startswith("Exception ignored "):
            self._ignores_next = True
        elif ERROR_LINE.match(line):
            if self._ignores_next:
                self._ignores_next = False
                return
            # pydantic gives a count, perhaps a field, and only then the fault.
            self._lines_to_come = 2 if "ValidationError: " in line else int(line.endswith(":"))
            self._error = line
            self._cause.offer(line)
        elif self._lines_to_come and line:
            # After the fault it quotes its input, which may hold a secret.
            fault, is_last, _ = line.strip().partition(" [type=")
            self._lines_to_come = 0 if is_last else self._lines_to_come - 1
            self._error += f" {fault}"
            self._cause.offer(self._error)


class Tee:
    """Puts a pipe in place of one of our descriptors, and copies it to where that led."""

    def __init__(self, descriptor: int, scanner: ErrorScanner) -> None:
        self._descriptor = descriptor
        self._scanner = scanner
        self._sink = os.dup(descriptor)
        self._source, inlet = os.pipe()
        os.dup2(inlet, descriptor)
        os.close(inlet)
        self._closing, self._close = os.pipe()
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.dup2(self._sink, self._descriptor)
        os.close(self._close)
        self._thread.join(FLUSH_SECONDS)

    def _copy(self) -> None:
        while self._closing not in select.select([self._source, self._closing], [], [])[0]:
            self._pass_on(os.read(self._source, 1 << 16))
        # Not to the pipe's end: a daemon may hold it open, and go on writing.
        unread = fcntl.ioctl(self._source, termios.FIONREAD, bytes(4))
        if size := int.from_bytes(unread, sys.byteorder):
            self._pass_on(os.read(self._source, size))
        self._scanner.feed(b"\n")

    def _pass_on(self, data: bytes) -> None:
        self._scanner.feed(data)
        # A log that is gone must not stop the engine.
        with contextlib.suppress(OSError):
            while data:
                select.select([], [self._sink], [])
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(self._sink, data) :]


@contextlib.contextmanager
def scanning_output(cause: RootCause) -> Iterator[None]:
    """Ours, and that of every process that we start meanwhile."""
    tees = [Tee(descriptor, ErrorScanner(cause)) for descriptor in (1, 2)]
    try:
        yield
    finally:
        for tee in tees:
            tee.close()


def write_termination_message(cause: str) -> None:
    """Without one the kubelet quotes the log's tail, which seldom reaches back to the cause."""
    for name, value in os.environ.items():
        if SECRET_VARIABLE.search(name) and len(value.strip()) > 3:
            cause = cause.replace(value.strip(), "[hidden]")
    message = cause.encode(errors="replace")
    if len(message) > MAX_CAUSE_BYTES:
        # Between words: half a secret would not be recognised as one.
        message = message[:MAX_CAUSE_BYTES].rpartition(b" ")[0]
    with contextlib.suppress(OSError):
        # The engine may have written its own.
        if message and not TERMINATION_LOG.stat().st_size:
            TERMINATION_LOG.write_bytes(message)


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
            hint = " An elastic engine needs ray[default] in its image, or backend mp." * (
                command[0] == "ray"
            )
            raise LaunchError(f"cannot run {command[0]}: {error.strerror}.{hint}") from error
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


def meet_followers(address: tuple[str, int], count: int, children: Children) -> None:
    """An engine waits only minutes for its peers, and pulling an image can take longer."""
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    with socket.create_server(address, family=family) as server, contextlib.ExitStack() as held:
        log(f"waiting for {count} other pods of this engine")
        for _ in range(count):
            while not is_readable(server):
                children.pause(POLL_SECONDS)
            held.enter_context(server.accept()[0])


def meet_leader(address: tuple[str, int], children: Children) -> None:
    """It hangs up once all are there."""
    log("waiting for the other pods of this engine")
    while True:
        with contextlib.suppress(OSError), socket.create_connection(address, timeout=1) as leader:
            while not is_readable(leader):
                children.pause(POLL_SECONDS)
            return
        children.pause(POLL_SECONDS)


def is_readable(sock: socket.socket) -> bool:
    return bool(select.select([sock], [], [], 0)[0])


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
            message = f"Ray refuses our token ({error.code}). Was RAY_AUTH_MODE changed?"
            raise LaunchError(message) from error
        return 0
    except (OSError, ValueError, LookupError, TypeError):
        return 0


def await_dashboard(dashboard: str, children: Children) -> None:
    """A Ray that lacks the dashboard's packages starts without it, and reports no error."""
    deadline = time.monotonic() + DASHBOARD_SECONDS
    while not accepts(urllib.parse.urlsplit(dashboard).netloc):
        if time.monotonic() > deadline:
            raise LaunchError(
                "Ray's dashboard did not start. An elastic engine needs ray[default] in its image."
            )
        children.pause(POLL_SECONDS)


def strip_api_key() -> None:
    """A Secret made from a file often ends in a newline, which no client can send."""
    # A blank key stays as it is: to vLLM an empty one means that none is needed.
    if key := os.environ.get("VLLM_API_KEY", "").strip():
        os.environ["VLLM_API_KEY"] = key


def keep_caches(folders: list[str]) -> None:
    """Out of the container's own layer, which a restart empties. What the user has set up stays."""
    writable = [each for each in folders if os.access(each, os.W_OK)]
    if not writable or "XDG_CACHE_HOME" in os.environ:
        return
    for variable, usual in CACHES.items():
        path = Path(os.path.expanduser(usual))  # noqa: PTH111 - Path's own raises with no home.
        is_mounted = any(map(os.path.ismount, list(path.parents)[:-1]))
        if not (os.path.lexists(path) or is_mounted):
            os.environ.setdefault(variable, f"{writable[0]}/{variable.lower()}")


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
    parser.add_argument("--meet-at", nargs=2, help="the host and the port where all pods meet")
    parser.add_argument("--followers", type=int, help="how many the leader waits for there")
    parser.add_argument("--first", type=json.loads, help="a command to run to its end, as JSON")
    parser.add_argument("--beside", type=json.loads, help="a frontend to run as well, as JSON")
    parser.add_argument("--ray-dashboard")
    parser.add_argument("--await-gpus", type=int, help="wait until Ray has this many GPUs")
    parser.add_argument("--newer-flags", type=json.loads, default={}, help="flag: [package, since]")
    parser.add_argument("--cache", action="append", default=[], help="the first writable is used")
    parser.add_argument("command", nargs="+")
    return parser.parse_args()


def stop_seconds(options: argparse.Namespace) -> float:
    """The sidecar leaves a file beside this one if the setting changes while the pod runs."""
    path = Path(__file__).with_name("settings.json")
    if path.exists():
        return float(json.loads(path.read_bytes())["drain"]["stopSeconds"])
    return float(options.stop_seconds)


def run(options: argparse.Namespace, children: Children) -> int:
    if options.meet_at:
        address = options.meet_at[0], int(options.meet_at[1])
        if not address[0]:
            raise LaunchError("the kubelet has started this engine without its leader's address")
        if options.followers:
            meet_followers(address, options.followers, children)
        else:
            meet_leader(address, children)
    if options.await_address:
        children.until(lambda: accepts(options.await_address), options.await_address)
    if options.first and (code := children.wait(children.start(options.first))):
        log(f"{options.first[0]} exited with status {code}")
        return code
    if options.await_gpus:
        await_dashboard(options.ray_dashboard, children)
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
            children.stop(engine, stop_seconds(options))
        raise
    if children.has_ended(engine):
        return code
    children.stop(engine, stop_seconds(options))
    log(f"the frontend exited with status {code}")
    return code or 1


def main() -> int:
    options = parse_arguments()
    # Held until we exit, which the sidecar can then see.
    fcntl.flock(os.open(__file__, os.O_RDONLY), fcntl.LOCK_SH)
    strip_api_key()
    keep_caches(options.cache)
    # Before any thread starts, so that all of them have the signals blocked.
    children = Children()
    cause, failure = RootCause(), ""
    with scanning_output(cause):
        try:
            code = run(options, children)
        except StoppedError:
            code = 0
        except LaunchError as error:
            code, failure = 1, str(error)
            log(failure)
        finally:
            children.kill_all()
    if code:
        write_termination_message(failure or cause.text)
    return code


if __name__ == "__main__":
    sys.exit(main())
