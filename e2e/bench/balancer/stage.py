"""Starts engines, sidecars and what stands before them, each on a loopback address of its own."""

import os
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from e2e.bench.sidecar.contenders import fastest_python, nginx_config
from e2e.sim import local
from e2e.sim.settings import Settings
from llmscaler.api import sidecar
from llmscaler.api.names import CONTROL_PORT, ENGINE_PORT, PROXY_PORT
from llmscaler.api.progress import Progress
from llmscaler.api.sidecar import Balancing, Intent, SidecarConfig
from llmscaler.api.spec import Drain, Health

START_SECONDS = 60
FRONT = "127.0.2.1"

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Process:
    command: Command
    # The address, the port and the path that answer 200 once it serves.
    ready_at: tuple[str, int, str]
    env: Mapping[str, str] | None = None


@contextmanager
def running(*processes: Process) -> Iterator[list[int]]:
    """Gives their IDs, once all serve."""
    started = [
        subprocess.Popen(
            each.command,
            env={**os.environ, **(each.env or {})},
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        for each in processes
    ]
    try:
        deadline = time.monotonic() + START_SECONDS
        for each, process in zip(processes, started, strict=True):
            while not _answers(*each.ready_at):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{each.command} did not start")
                time.sleep(0.05)
        yield [process.pid for process in started]
    finally:
        for process in started:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(ip: str, port: int, path: str) -> bool:
    with suppress(OSError), closing(HTTPConnection(ip, port, timeout=5)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


@dataclass(frozen=True)
class Stage:
    folder: Path
    # Debian's nginx and HAProxy, and the SGLang router's package.
    programs: Path
    router: Path

    def engine(self, ip: str, settings: Settings, slots: int) -> Process:
        env = local.environment(self.folder, [])
        env |= {f"SIM_{name.upper()}": str(value) for name, value in settings._asdict().items()}
        flags = (f"--host={ip}", f"--port={ENGINE_PORT}", f"--max-num-seqs={slots}")
        command: Command = [local.SIM_DIR / "bin/vllm", "serve", "sim", *flags]
        return Process(command, (ip, ENGINE_PORT, "/health"), env)

    def sidecar(self, ip: str) -> Process:
        return self._pod(ip, self._config(ip))

    def balancer(self, ip: str, engines: Sequence[str], peers: Sequence[str] = ()) -> Process:
        balancing = Balancing(
            members={each: each for each in engines},
            peers=[each for each in peers if each != ip],
            max_queued_requests=2048,
            queue_timeout_seconds=600,
            move_after_seconds=30,
        )
        stored = self.folder / f"{ip}.json"
        stored.write_text(Progress(intent=Intent(balancing=balancing)).to_json())
        ours = {"role": "Balancer", "progress_path": str(stored)}
        return self._pod(ip, self._config(ip).model_copy(update=ours))

    def haproxy(self, engines: Sequence[str], maxconn: int) -> Process:
        lines = [
            *("global", "nbthread 1", "maxconn 4096", "listen front", "mode http"),
            *(f"bind {FRONT}:{PROXY_PORT}", "balance leastconn", "option http-no-delay"),
            *("http-reuse always", "timeout connect 5s", "timeout client 1h", "timeout server 1h"),
            "timeout queue 1h",
            *(f"server {ip} {ip}:{ENGINE_PORT} maxconn {maxconn}" for ip in engines),
        ]
        (config := self.folder / "haproxy.cfg").write_text("\n".join(lines) + "\n")
        libraries = ":".join(map(str, self.programs.glob("usr/lib/*-linux-gnu")))
        command: Command = [self.programs / "usr/sbin/haproxy", "-db", "-f", config]
        return Process(command, (FRONT, PROXY_PORT, "/health"), {"LD_LIBRARY_PATH": libraries})

    def sglang_router(self, engines: Sequence[str], options: Sequence[str]) -> Process:
        command = [
            *(sys.executable, "-m", "sglang_router.launch_router", "--log-level=error"),
            *(f"--host={FRONT}", f"--port={PROXY_PORT}", *options),
            *("--worker-urls", *(f"http://{ip}:{ENGINE_PORT}" for ip in engines)),
        ]
        return Process(command, (FRONT, PROXY_PORT, "/readiness"), {"PYTHONPATH": str(self.router)})

    def nginx(self, engines: Sequence[str]) -> Process:
        servers = " ".join(f"server {ip}:{PROXY_PORT};" for ip in engines)
        upstream = f"least_conn; {servers}"
        (self.folder / "nginx.conf").write_text(nginx_config(upstream, FRONT))
        nginx = self.programs / "usr/sbin/nginx"
        command: Command = [nginx, "-e", "stderr", "-p", self.folder, "-c", "nginx.conf"]
        return Process(command, (FRONT, PROXY_PORT, "/health"))

    def _config(self, ip: str) -> SidecarConfig:
        (self.folder / ip).mkdir(exist_ok=True)
        return SidecarConfig(
            deployment="bench",
            engine="vllm",
            drain=Drain(),
            health=Health(),
            hold_seconds=0,
            hook_token="unused",
            launcher_path=str(self.folder / ip / "launcher.py"),
            public_key_path=str(self.folder / "key.pem"),
        )

    def _pod(self, ip: str, config: SidecarConfig) -> Process:
        command = [fastest_python(), "-m", "e2e.bench.balancer.pod", ip, config.to_json()]
        path = f"{os.environ['PYTHONPATH']}:{sysconfig.get_path('purelib')}"
        return Process(command, (ip, CONTROL_PORT, sidecar.READY_PATH), {"PYTHONPATH": path})
