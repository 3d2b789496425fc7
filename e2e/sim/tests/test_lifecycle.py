"""How the engine stops, dies and misleads."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pytest

DEAD_STREAM = Path(__file__).parent / "captures" / "dead-engine-stream.txt"


def is_listening(pod):
    with socket.socket() as probe:
        return probe.connect_ex((pod.ip, 8200)) == 0


def test_sigterm_freezes_open_replies_until_their_clients_leave(new_pod, holders, wait_for):
    pod = new_pod().serve()
    pod.http.timeout = 4
    lines = pod.complete(2000, stream=True).iter_lines()
    next(lines)
    pod.server.terminate()
    wait_for(lambda: not is_listening(pod) and not holders(pod))
    with pytest.raises(subprocess.TimeoutExpired):
        pod.server.wait(0.7)
    with pytest.raises(httpx.ReadTimeout):
        list(lines)
    assert pod.server.wait(10) == 0


def test_memory_outlasts_the_server(new_pod, holders):
    pod = new_pod(SIM_RELEASE_SECONDS="60").serve()
    pod.server.terminate()
    assert pod.server.wait(10) == 0
    assert holders(pod)


def test_a_shutdown_timeout_lets_replies_finish(new_pod):
    pod = new_pod().serve("--shutdown-timeout 60")
    reply = pod.complete(10, stream=True)
    pod.server.terminate()
    assert b'"finish_reason":"length"' in reply.read()


def test_a_frozen_rank_looks_healthy_and_a_dead_one_ends_the_engine(new_pod, holders):
    pod = new_pod().serve()
    (rank,) = holders(pod)
    os.kill(rank, signal.SIGSTOP)
    reply = pod.complete(1, stream=True)
    assert reply.status_code == pod.http.get("/health").status_code == 200
    assert pod.metric("num_requests_running") == pod.metric("num_requests_waiting") == 0
    os.kill(rank, signal.SIGKILL)
    assert [line for line in reply.iter_lines() if line] == DEAD_STREAM.read_text().splitlines()
    assert pod.server.wait(10) == 0


def test_a_hung_server_must_be_killed_and_leaves_its_rank_behind(new_pod, holders):
    pod = new_pod(SIM_HANG_ON_EXIT="1", SIM_RELEASE_SECONDS="0").serve()
    pod.server.terminate()
    assert pod.complete(3).json()["usage"]["completion_tokens"] == 3
    pod.server.kill()
    pod.server.wait()
    time.sleep(0.3)
    assert holders(pod)


def test_gauges_miss_a_request_in_prefill(new_pod):
    pod = new_pod(SIM_PREFILL_SECONDS="60").serve("--enable-server-load-tracking")
    with contextlib.closing(pod.complete(1, stream=True)):
        time.sleep(0.3)
        assert pod.http.get("/load").json() == {"server_load": 1}
        assert pod.metric("num_requests_running") == pod.metric("num_requests_waiting") == 0


def test_a_crash_on_start(new_pod):
    pod = new_pod(SIM_CRASH_ON_START="1")
    status, errors = pod.run(f"vllm serve sim --host {pod.ip}")
    assert (status, "CUDA error" in errors) == (1, True)
