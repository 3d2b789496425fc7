"""The real NVML binding on the stand-in library. The kubelet's API is tested on the cluster."""

import os
import re
import subprocess
from types import SimpleNamespace as Names

import pynvml
import pytest
from aiohttp.test_utils import TestClient, TestServer

from e2e.sim import local
from e2e.sim.gpu.memory import create_devices, minor_number
from llmscaler.api.gpus import Allocation, Device, DraDevice, GpuReport
from llmscaler.api.signing import Signer, Verifier
from llmscaler.common.tasks import until
from llmscaler.gpu import series
from llmscaler.gpu.settings import EvidenceSettings
from llmscaler.node_agent import nvml
from llmscaler.node_agent.devices import NvmlError, pod_uid_in, read_devices
from llmscaler.node_agent.main import Agent, application
from llmscaler.node_agent.pod_resources import Claim, PodResources
from llmscaler.node_agent.report import joined

NVIDIA = "nvidia.com/gpu"
UID = "0a1b2c3d-1111-2222-3333-444455556666"


@pytest.mark.parametrize(
    ("cgroups", "uid"),
    [
        (f"4:memory:/kubepods/burstable/pod{UID}/abc", UID),
        (f"0::/../kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/cri-abc.scope", UID),
        ("0::/system.slice/podman.service", None),
    ],
)
def test_a_process_is_traced_to_its_pod(cgroups, uid):
    assert pod_uid_in(cgroups) == uid


@pytest.fixture
def held_gpu(tmp_path, monkeypatch):
    ids = create_devices(tmp_path, "node", 2)
    monkeypatch.setenv("SIM_GPU_DIR", str(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(local.build_library(tmp_path).parent))
    command, env = ["sim-gpu", "hold", ids[0], "5000"], local.environment(tmp_path, ids)
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().startswith(b"holding")
        yield ids, holder
        holder.kill()


async def test_memory_is_reported_with_its_holder_until_that_dies(held_gpu):
    (held, idle), holder = held_gpu
    devices = {each.id: each for each in await read_devices()}
    assert [(each.pid, each.used_mib) for each in devices[held].processes] == [(holder.pid, 5000)]
    assert (devices[held].used_mib, devices[idle].used_mib) == (5003, 3)
    os.kill(holder.pid, 9)
    await until(holder.poll)
    assert [each.used_mib for each in await read_devices()] == [3, 3]


async def test_a_driver_that_cannot_be_loaded_is_an_error_and_not_an_empty_node(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(local.build_library(tmp_path).parent))
    monkeypatch.setenv("SIM_GPU_DIR", str(tmp_path / "missing"))
    with pytest.raises(NvmlError, match="NVML failed"):
        await read_devices()


async def test_it_answers_only_the_operator_and_names_a_missing_kubelet(tmp_path):
    signer, key = Signer(), tmp_path / "public.pem"
    key.write_text(signer.public_pem)
    app = application(Verifier(key, UID), Agent(str(tmp_path / "kubelet.sock")))
    async with TestClient(TestServer(app)) as client:
        for headers in ({}, Signer().headers(UID), signer.headers("another-pod")):
            assert (await client.get("/gpus", headers=headers)).status == 403
        report = await (await client.get("/gpus", headers=signer.headers(UID))).json()
        assert (await client.get("/ready")).status == 503
    assert "pod-resources API failed" in report["error"]


async def test_every_name_of_a_gpu_leads_to_it_in_the_agent_and_in_the_exporter(held_gpu):
    (held, _), _ = held_gpu
    index, minor = sorted(held_gpu[0]).index(held), minor_number(held)
    assert index != minor
    names = [held, str(index), f"nvidia{minor}", f"nvidia{minor}/vgpu2", f"{held}::2"]
    allocations = [Allocation(namespace="n", pod="p", resource=NVIDIA, devices=names)]
    claims = [
        Claim("n", pod, DraDevice(driver=driver, pool="node", device=f"gpu-{minor}"))
        for pod, driver in (("claimer", "gpu.nvidia.com"), ("other", "dra.net"))
    ]
    report = joined(PodResources(set(), allocations, claims), await read_devices(), 256)
    assert {each.pod: each.devices for each in report.allocations} == {
        "p": [held] * 3 + [f"{held}::2"] * 2,
        "claimer": [held],
    }
    assert {report.device(name).used_mib for name in names} == {5003}
    labels = {"UUID": held, "gpu": "1", "device": "nvidia1"}
    exported = series.report(EvidenceSettings().exporters["dcgm"], [(labels, 7)], 30)
    assert {exported.device(name).id for name in (held, "1", "nvidia1/vgpu0")} == {held}


def fake_nvml(monkeypatch, **answers):
    """For what the stand-in library lacks. A call with no answer is not supported."""

    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {"Init": lambda: 0, "Shutdown": lambda: 0, "DeviceGetCount": lambda: 1} | answers
    answers |= {"DeviceGetHandleByIndex": lambda _: "GPU-a", "DeviceGetUUID": lambda h: h}
    for name in dir(pynvml):
        if re.match("nvml(Device|GpuInstance|Init|Shutdown)", name):
            monkeypatch.setattr(pynvml, name, answers.get(name.removeprefix("nvml"), unsupported))
    return [Device.model_validate(each) for each in nvml.read_devices()]


def test_a_mig_instance_has_one_id_in_the_agent_and_in_the_exporter(monkeypatch):
    devices = fake_nvml(
        monkeypatch,
        DeviceGetMinorNumber=lambda _: 3,
        DeviceGetMigMode=lambda _: [1, 1],
        DeviceGetMaxMigDeviceCount=lambda _: 2,
        DeviceGetMigDeviceHandleByIndex=lambda _, slot: f"MIG-{slot}",
        DeviceGetGpuInstanceId=lambda handle: 7 + int(handle[-1]),
        DeviceGetGpuInstanceById=lambda _, number: number,
        GpuInstanceGetInfo=lambda n: Names(profileId=19, placement=Names(start=n - 7)),
        DeviceGetMemoryInfo=lambda *_: Names(used=0),
        DeviceGetComputeRunningProcesses=lambda _: [],
    )
    claim = DraDevice(driver="gpu.nvidia.com", pool="node", device="gpu-3-mig-1g10gb-19-1")
    given = Allocation(
        namespace="n", pod="p", resource=NVIDIA, devices=["MIG-1", "0:1", "nvidia3/gi8"]
    )
    report = joined(PodResources(set(), [given], [Claim("n", "p", claim)]), devices, 256)
    labels = {"UUID": "GPU-a", "GPU_I_ID": "8"}
    [exported] = series.report(EvidenceSettings().exporters["dcgm"], [(labels, 7)], 30).devices
    assert [name for each in report.allocations for name in each.devices] == [exported.id] * 4


@pytest.mark.parametrize("processes", [[], [Names(pid=7, usedGpuMemory=None)]])
def test_a_gpu_with_no_memory_of_its_own_is_judged_by_its_processes(monkeypatch, processes):
    [device] = fake_nvml(monkeypatch, DeviceGetComputeRunningProcesses=lambda _: processes)
    assert GpuReport().is_idle(device) == (not processes)
