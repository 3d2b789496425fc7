"""From an exporter's page to a verdict."""

import asyncio

import httpx
import pytest
from pydantic import ValidationError

from llmscaler.api.progress import Progress
from llmscaler.gpu.exporter import ExporterPod
from llmscaler.gpu.settings import EvidenceSettings
from llmscaler.plan.gpu.release import judge
from llmscaler.state.world import GpuSample, Node
from tests.builders import NOW, ago, pod

OURS = 'namespace="ns",pod="a"'
GAUDI = {"idLabels": ["UUID"]}


async def read(page, name="dcgm", **own):
    def serve(_):
        if isinstance(page, Exception):
            raise page
        return httpx.Response(200, content=page)

    exporter = EvidenceSettings(exporters={name: own}).exporters[name]
    async with httpx.AsyncClient(transport=httpx.MockTransport(serve)) as client:
        return await ExporterPod(client, exporter, "127.0.0.1").read()


def outcome(report, stopped_ago, device="GPU-1", ended=False, **node):
    node = Node("node", has_evidence=True, reading=GpuSample(report, NOW), **node)
    progress = Progress(devices=[device], stopped_at=ago(stopped_ago))
    found = judge(pod("a", node=node, ended=ended, progress=dict(progress)), NOW)
    return found and found.outcome


def dcgm(value, labels=OURS):
    return f'DCGM_FI_DEV_FB_USED{{UUID="GPU-1",{labels}}} {value}\n'


@pytest.mark.parametrize(
    ("name", "own", "page", "device", "mib"),
    [
        ("dcgm", {}, dcgm(3), "GPU-1", 3),
        (
            "dcgm",
            {},
            'DCGM_FI_DEV_FB_USED{uuid="GPU-1",pod_name="a",pod_namespace="ns"} 3',
            "GPU-1",
            3,
        ),
        ("dcgm", {}, dcgm(3, f'GPU_I_ID="7",{OURS}'), "GPU-1/7", 3),
        ("amd", {}, f'amd_gpu_used_vram{{gpu_id="0",{OURS}}} 283', "0", 283),
        (
            "ascend",
            {},
            'npu_chip_info_hbm_used_memory{id="2",pod_name="a",namespace="ns"} 3300 1798172552000',
            "2",
            3300,
        ),
        ("gaudi", GAUDI, f'habanalabs_memory_used_bytes{{UUID="u",{OURS}}} 805306368', "u", 768),
    ],
)
async def test_each_preset_reads_an_idle_device_and_its_owner(name, own, page, device, mib):
    report = await read(page, name, **own)
    assert [(each.id, each.used_mib) for each in report.devices] == [(device, mib)]
    assert [(each.namespace, each.pod, each.devices) for each in report.allocations] == [
        ("ns", "a", [device])
    ]
    assert outcome(report, 31, device) == "Released"


def test_a_preset_that_lacks_a_name_asks_for_it():
    with pytest.raises(ValidationError, match=r"gaudi\.idLabels"):
        EvidenceSettings(exporters={"gaudi": {}})


async def test_a_clean_value_may_be_30_s_old_and_a_dirty_one_gets_that_long_too():
    clean, dirty = await read(dcgm(3)), await read(dcgm(70_000))
    assert (outcome(clean, 29), outcome(clean, 30)) == (None, "Released")
    assert (outcome(dirty, 89), outcome(dirty, 90)) == (None, "Leaked")


@pytest.mark.parametrize(
    "page",
    [
        "",
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-1"} 0',
        dcgm("NaN"),
        dcgm("1e308"),
        dcgm("x"),
        "<html>",
        httpx.ConnectError(""),
    ],
    ids=["reloading", "no memory series", "NaN", "absurd", "garbage", "not metrics", "down"],
)
async def test_no_data_is_never_released(page):
    report = await read(page)
    assert (outcome(report, 60), outcome(report, 90)) == (None, "Unverified")


async def test_a_page_that_trickles_is_given_up(monkeypatch):
    monkeypatch.setattr("llmscaler.gpu.exporter.DEADLINE_SECONDS", 0.1)

    async def endless():
        while True:
            yield dcgm(3).encode()
            await asyncio.sleep(0.01)

    report = await read(endless())
    assert (report.devices, report.error) == ([], "the exporter did not answer: TimeoutError")


async def test_more_series_than_a_node_can_have_are_not_parsed():
    assert (await read(dcgm(3) * 20_000)).devices == []


async def test_mig_instances_of_one_gpu_are_judged_apart():
    report = await read(
        dcgm(3, f'GPU_I_ID="1",{OURS}') + dcgm(9000, 'GPU_I_ID="2",namespace="x",pod="y"')
    )
    assert outcome(report, 31, "GPU-1/1") == "Released"


async def test_the_total_of_a_shared_gpu_is_no_leak():
    sliced = await read(dcgm(9000) + dcgm(0, f'vgpu="1",{OURS}'))
    assert sliced.devices[0].used_mib == 9000
    assert (
        outcome(sliced, 31) == outcome(await read(dcgm(9000)), 31, shares_gpus=True) == "Unverified"
    )


async def test_a_successors_memory_is_no_leak_with_or_without_its_label():
    labelled, unlabelled = (
        await read(dcgm(9000, 'namespace="x",pod="y"')),
        await read(dcgm(9000, 'pod=""')),
    )
    assert outcome(labelled, 90) == outcome(unlabelled, 90, ended=True) == "Unverified"
