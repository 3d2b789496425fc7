"""Run commands and daemons, and show their last words when they fail."""

import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from e2e.cluster.errors import ClusterError
from e2e.cluster.steps import POLL_SECONDS, raise_if_cancelled, wait_until

Argument = str | Path


def tail(text: str, lines: int = 30) -> str:
    return "\n".join(text.splitlines()[-lines:])


def flags(options: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items()]


def signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, number)


def run(*command: Argument, env: Mapping[str, str] | None = None, cancellable: bool = True) -> str:
    """Return the command's output. If the step is cancelled, the command is killed."""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, **(env or {})},
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, errors = _communicate(process, cancellable)
        except BaseException:
            signal_group(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        summary = f"{shlex.join(map(str, command))} exited with status {process.returncode}:"
        raise ClusterError("\n".join(filter(None, [summary, tail(output), tail(errors)])))
    return output


def _communicate(process: subprocess.Popen[str], cancellable: bool) -> tuple[str, str]:
    while True:
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=POLL_SECONDS)
        if cancellable:
            raise_if_cancelled()


def succeeds(*command: Argument) -> bool:
    try:
        run(*command)
    except (ClusterError, FileNotFoundError):
        return False
    return True


class Daemons:
    """Long-running processes, cut off from the caller's terminal, each with a log file."""

    def __init__(self, logs: Path) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self._logs = logs
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, command: Sequence[Argument], cwd: Path | None = None) -> int:
        with self._log(name).open("wb") as log:
            self._processes[name] = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=cwd,
                start_new_session=True,
            )
        return self._processes[name].pid

    def wait_for(self, name: str, is_ready: Callable[[], bool], seconds: float = 120) -> None:
        """Wait for one daemon to be ready, but give up at once if any of them exits."""
        try:
            wait_until(lambda: bool(self._exited()) or is_ready(), f"{name} to be ready", seconds)
        except ClusterError as error:
            raise self._failure(name, str(error)) from None
        if exited := self._exited():
            raise self._failure(exited[0], f"{exited[0]} exited")

    def kill(self) -> None:
        for process in self._processes.values():
            process.kill()
            process.wait()

    def _exited(self) -> list[str]:
        return [name for name, process in self._processes.items() if process.poll() is not None]

    def _log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def _failure(self, name: str, what: str) -> ClusterError:
        ending = tail(self._log(name).read_text(errors="replace"))
        return ClusterError(f"{what}. The log of {name} ends:\n{ending}")
