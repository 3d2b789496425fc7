import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import grpc
import pynvml
import pytest

from e2e.sim import local
from e2e.sim.gpu import memory
from e2e.sim.gpu.plugin import messages, services

MIB = 1 << 20
READER = """
import pynvml as n, sys
n.nvmlInit()
device = n.nvmlDeviceGetHandleByUUID(sys.argv[1])
used = n.nvmlDeviceGetMemoryInfo(device, version=n.nvmlMemory_v2).used
print(used >> 20, len(n.nvmlDeviceGetComputeRunningProcesses(device)))
"""


def hold(pod, mib):
    holder = pod.start(f"sim-gpu hold {pod.devices[0]} {mib}", stdout=subprocess.PIPE)
    with holder.stdout:
        assert holder.stdout.readline().startswith("holding")
    return holder


def used_mib(device):
    return pynvml.nvmlDeviceGetMemoryInfo(device, version=pynvml.nvmlMemory_v2).used // MIB


def test_an_idle_device_is_not_empty(new_pod, nvml):
    uuid = new_pod().devices[0]
    with nvml(uuid) as device:
        v1 = pynvml.nvmlDeviceGetMemoryInfo(device)
        assert used_mib(device) == memory.IDLE_MIB
        assert v1.used == (memory.IDLE_MIB + memory.RESERVED_MIB) * MIB
        assert v1.used + v1.free == v1.total == memory.TOTAL_MIB * MIB
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        assert uuid in map(pynvml.nvmlDeviceGetUUID, handles)
        assert "80GB" in pynvml.nvmlDeviceGetName(device)
        assert pynvml.nvmlDeviceGetGraphicsRunningProcesses(device) == []
        assert pynvml.nvmlDeviceGetMPSComputeRunningProcesses(device) == []
        with pytest.raises(pynvml.NVMLError_NotSupported):
            pynvml.nvmlDeviceGetMigMode(device)
        with pytest.raises(pynvml.NVMLError_NotFound):
            pynvml.nvmlDeviceGetHandleByUUID("GPU-unknown")


def test_memory_is_freed_only_by_death(new_pod, nvml):
    pod = new_pod()
    holder = hold(pod, 4000)
    holder.send_signal(signal.SIGSTOP)
    with nvml(pod.devices[0]) as device:
        (process,) = pynvml.nvmlDeviceGetComputeRunningProcesses(device)
        assert (process.pid, process.usedGpuMemory) == (holder.pid, 4000 * MIB)
        assert used_mib(device) == 4000 + memory.IDLE_MIB
        pod.kill()
        assert used_mib(device) == memory.IDLE_MIB
        assert pynvml.nvmlDeviceGetComputeRunningProcesses(device) == []


def test_shared_memory_never_reads_as_free_between_its_owner_and_its_heir(new_pod, nvml):
    pod = new_pod()
    owner = hold(pod, 4000)
    heir = pod.start(f"sim-gpu inherit {pod.devices[0]} 60", stdout=subprocess.PIPE)
    with heir.stdout, nvml(pod.devices[0]) as device:
        assert heir.stdout.readline().startswith("sharing")
        assert [p.pid for p in pynvml.nvmlDeviceGetComputeRunningProcesses(device)] == [owner.pid]
        heir.send_signal(signal.SIGSTOP)  # as on a busy machine
        os.waitpid(heir.pid, os.WUNTRACED)
        owner.kill()
        owner.wait()
        assert used_mib(device) == 4000 + memory.IDLE_MIB
        assert [p.pid for p in pynvml.nvmlDeviceGetComputeRunningProcesses(device)] == [heir.pid]


def test_a_process_in_another_pid_namespace_counts_but_is_not_listed(new_pod, library):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("cannot make a pid namespace")
    pod = new_pod()
    hold(pod, 4000)
    read = [sys.executable, "-c", READER, pod.devices[0]]
    env = pod.env | {"LD_LIBRARY_PATH": str(library.parent)}
    assert subprocess.check_output(read, env=env).split() == [b"4003", b"1"]
    assert subprocess.check_output(unshare + read, env=env).split() == [b"4003", b"0"]


def test_an_engine_cannot_start_on_a_dirty_device(new_pod):
    pod = new_pod()
    hold(pod, 20_000)
    status, errors = pod.run(f"vllm serve sim --host {pod.ip}")
    assert status == 1
    assert "CUDA out of memory" in errors


class Kubelet:
    def __init__(self, folder):
        self.registrations = Queue()
        self.server = grpc.server(ThreadPoolExecutor(1))
        services.add_RegistrationServicer_to_server(self, self.server)
        self.server.add_insecure_port(f"unix:{folder}/kubelet.sock")
        self.server.start()

    def Register(self, request, context):  # noqa: N802
        self.registrations.put(request)
        return messages.Empty()


def test_the_plugin_serves_each_kubelet_in_turn(new_pod, library, tmp_path_factory):
    folder = tmp_path_factory.mktemp("k")  # short, as a socket's path must be
    new_pod(SIM_GPU_DIR=str(folder)).start(
        "python3 -m e2e.sim.gpu.plugin --node a --count 3 "
        f"--library {library} --kubelet-dir {folder}",
        cwd=local.SIM_DIR.parents[1],
    )
    for _ in range(2):
        kubelet = Kubelet(folder)
        registration = kubelet.registrations.get(timeout=30)
        assert (registration.version, registration.resource_name) == ("v1beta1", "nvidia.com/gpu")
        with grpc.insecure_channel(f"unix:{folder}/{registration.endpoint}") as channel:
            plugin = services.DevicePluginStub(channel)
            ids = [device.id for device in next(plugin.ListAndWatch(messages.Empty())).devices]
            request = messages.AllocateRequest(containers=[{"device_ids": ids[:2]}])
            (container,) = plugin.Allocate(request).containers
        assert sorted(ids) == sorted(device.name for device in (folder / "devices").iterdir())
        assert len(ids) == 3
        assert container.envs["NVIDIA_VISIBLE_DEVICES"] == ",".join(ids[:2])
        assert container.mounts[0].host_path == str(folder)
        kubelet.server.stop(grace=1).wait()
        (folder / registration.endpoint).unlink()
    assert (folder / "lib" / library.name).read_bytes() == library.read_bytes()
