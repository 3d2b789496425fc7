"""The real NVML binding on the stand-in library. The kubelet's API is tested on the cluster."""

import os
import subprocess

import pytest
from aiohttp.test_utils import TestClient, TestServer

from e2e.sim import local
from e2e.sim.gpu.memory import create_devices
from llmscaler.api.signing import Signer, Verifier
from llmscaler.common.tasks import until
from llmscaler.node_agent.devices import NvmlError, pod_uid_in, read_devices
from llmscaler.node_agent.main import application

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
    app = application(Verifier(key, UID), str(tmp_path / "kubelet.sock"))
    async with TestClient(TestServer(app)) as client:
        for headers in ({}, Signer().headers(UID), signer.headers("another-pod")):
            assert (await client.get("/gpus", headers=headers)).status == 403
        report = await (await client.get("/gpus", headers=signer.headers(UID))).json()
    assert "pod-resources API failed" in report["error"]
