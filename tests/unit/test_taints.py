"""When the taint for a leak is lifted."""

from llmscaler.api.gpus import Allocation, Device, GpuProcess, GpuReport
from llmscaler.api.status import Leak
from llmscaler.controller.gpu.taints import is_over
from llmscaler.state.leak_annotation import Entry
from llmscaler.state.world import GpuSample, Node
from tests.builders import NOW, ago

LEAK = Leak(device="GPU-0", resource="gpu", used_mib=900, holder="pid 7", pids=[7], pod_uid="uid")
ENTRY = Entry(leak=LEAK, namespace="ns", deployment="llm", pod="leaker", since=ago(10))


def node(owner, pids, asked_at=NOW):
    processes = [GpuProcess(pid=pid) for pid in pids]
    report = GpuReport(
        devices=[Device(id="GPU-0", used_mib=900 * len(pids), processes=processes)],
        allocations=[Allocation(namespace="ns", pod=owner, devices=["GPU-0"])],
    )
    return Node("node", has_evidence=True, reading=GpuSample(report, asked_at))


def test_a_clean_reading_lifts_it():
    assert is_over(ENTRY, node("leaker", []))


def test_a_successor_on_the_gpu_does_not_keep_it_for_good():
    assert is_over(ENTRY, node("successor", [8]))


def test_it_stays_while_the_leak_may_be_there():
    assert not is_over(ENTRY, node("successor", [7, 8]))
    assert not is_over(ENTRY, node("leaker", [8]))
    assert not is_over(ENTRY, node("successor", [8], asked_at=ago(11)))
