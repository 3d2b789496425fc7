import contextlib
import ctypes
import os
import random
import shlex
import signal
import subprocess
import time

import httpx
import pynvml
import pytest

from e2e.sim import local
from e2e.sim.gpu.memory import create_devices

QUICK = {"SIM_LOAD_SECONDS": "0", "SIM_RELEASE_SECONDS": "0.5", "SIM_COMMIT_SECONDS": "0.5"}


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if value := condition():
                return value
        time.sleep(0.02)
    raise AssertionError(f"still false after {seconds} s")


class Pod:
    """A loopback address, some devices and the processes started with them."""

    def __init__(self, state, gpus, env):
        self.ip = "127." + ".".join(str(random.randint(1, 254)) for _ in range(3))
        self.devices = create_devices(state, self.ip, gpus)
        self.env = local.environment(state, self.devices) | QUICK | env
        self.http = httpx.Client(base_url=f"http://{self.ip}:8200", trust_env=False, timeout=30)
        self.processes = []

    def start(self, command, **options):
        process = subprocess.Popen(
            shlex.split(command), env=self.env, start_new_session=True, text=True, **options
        )
        self.processes.append(process)
        return process

    def run(self, command):
        process = self.start(command, stderr=subprocess.PIPE)
        errors = process.communicate(timeout=30)[1]
        return process.returncode, errors

    def serve(self, flags=""):
        self.server = self.start(f"vllm serve sim --host {self.ip} --port 8200 {flags}")
        wait_for(lambda: self.http.get("/health").is_success)
        return self

    def complete(self, max_tokens, stream=False, rank=None):
        """Send a completion. A stream comes back as soon as its headers have."""
        body = {"model": "sim", "prompt": "a b", "max_tokens": max_tokens, "stream": stream}
        headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
        request = self.http.build_request("POST", "/v1/completions", json=body, headers=headers)
        return self.http.send(request, stream=stream)

    def metric(self, name, rank=0):
        prefix = f'vllm:{name}{{engine="{rank}"'
        lines = self.http.get("/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(prefix))

    def kill(self):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self.processes.clear()


@pytest.fixture(name="wait_for")
def wait_for_fixture():
    return wait_for


@pytest.fixture(scope="session")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("sim-gpu")


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return local.build_library(tmp_path_factory.mktemp("lib"))


def pod_factory(state):
    pods = []

    def new_pod(gpus=1, **env):
        pods.append(Pod(state, gpus, env))
        return pods[-1]

    yield new_pod
    for pod in pods:
        pod.kill()
        pod.http.close()


@pytest.fixture
def new_pod(state):
    yield from pod_factory(state)


@pytest.fixture(scope="module")
def new_shared_pod(state):
    yield from pod_factory(state)


@pytest.fixture
def nvml(state, library, monkeypatch):
    """A context in which the real binding talks to the stand-in library."""
    monkeypatch.setenv("SIM_GPU_DIR", str(state))
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    @contextlib.contextmanager
    def device(uuid):
        pynvml.nvmlInit()
        try:
            yield pynvml.nvmlDeviceGetHandleByUUID(uuid)
        finally:
            pynvml.nvmlShutdown()

    return device


@pytest.fixture
def holders(nvml):
    """The pids on a pod's devices."""

    def pids(pod):
        found = []
        for uuid in pod.devices:
            with nvml(uuid) as device:
                found += [p.pid for p in pynvml.nvmlDeviceGetComputeRunningProcesses(device)]
        return found

    return pids
