"""The node agent's reader and the verdict, against the real driver."""

import asyncio
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest

from llmscaler.api.gpus import GpuReport
from llmscaler.node_agent.devices import read_devices
from llmscaler.plan.gpu.release import judge
from llmscaler.state.world import GpuSample, Node
from tests.builders import NOW, pod

TAKEN_MIB = 16 * 1024


def read():
    began = time.monotonic()
    device = asyncio.run(read_devices())[0]
    print(f"read in {time.monotonic() - began:.2f} s: {device.to_json()}")
    return device


def outcome(device, seconds_after_the_stop):
    at = NOW + timedelta(seconds=seconds_after_the_stop)
    node = Node("node", has_evidence=True, reading=GpuSample(GpuReport(devices=[device]), at))
    verdict = judge(pod("llm", node=node, progress={"devices": [device.id], "stopped_at": NOW}), at)
    print(verdict and verdict.message)
    return verdict and verdict.outcome


@pytest.fixture
def tenant():
    assert outcome(read(), 0) == "Released", "something else is on the GPU"
    command = (sys.executable, "-m", "e2e.gpu.tenant", str(TAKEN_MIB))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("ending", ["exit", "SIGKILL"])
def test_memory_is_a_leak_while_its_process_lives_and_released_when_it_dies(tenant, ending):
    held = read()
    assert TAKEN_MIB <= held.used_mib < TAKEN_MIB + 2048
    assert (outcome(held, 1), outcome(held, 60)) == (None, "Leaked")

    began = time.monotonic()
    tenant.stdin.close() if ending == "exit" else tenant.kill()
    while outcome(read(), 1) != "Released":
        assert time.monotonic() - began < 30
    print(f"released {time.monotonic() - began:.2f} s after {ending}")


def test_a_frozen_process_is_named_as_the_holder(tenant):
    tenant.send_signal(signal.SIGSTOP)
    held = read()
    print(f"the tenant is pid {tenant.pid}")
    assert outcome(held, 60) == "Leaked"
    [holder] = held.processes
    assert holder.used_mib >= TAKEN_MIB
    assert (holder.pid, holder.name[:6]) == (tenant.pid, "python")
