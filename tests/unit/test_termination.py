"""A leaving pod's steps, and the verdict on its GPUs."""

from dataclasses import replace

import pytest

from llmscaler.api.gpus import Allocation, Device, GpuProcess, GpuReport
from llmscaler.api.sidecar import Intent, Load, SidecarState
from llmscaler.api.status import Leak, Status, Verdict
from llmscaler.plan.actions import (
    DeletePod,
    ReadGpus,
    Record,
    RemoveFinalizer,
    SendIntent,
    TaintNode,
)
from llmscaler.state.world import GpuSample, Node
from tests.builders import (
    ELASTIC,
    NOW,
    Planned,
    ago,
    changed,
    elastic_engine,
    pending,
    pod,
    spec,
    world,
)

EMPTY = spec(replicas=0)
DRAINING = Intent(hold=True, draining=True, serial=1)
LEAK = Leak(
    device="GPU-a",
    resource="nvidia.com/gpu",
    used_mib=900,
    holder="pid 7",
    pids=[7],
    pod_uid="uid-a",
)
CLEAN = Device(id="GPU-a", used_mib=3)
OURS = Device(id="GPU-a", used_mib=900, processes=[GpuProcess(pid=7, name="vllm", pod_uid="uid-a")])
MOVED = Device(
    id="GPU-a", used_mib=40_000, processes=[GpuProcess(pid=9, name="lmcache", pod_uid="x")]
)


def draining(since=5, **state):
    state = SidecarState(**{"intent": DRAINING, "serving": True, **state})
    progress = {"leaving_since": ago(since), "intent": DRAINING}
    return {"gate": False, "ready": False, "progress": progress, "state": state}


def plan(leaving, status=None):
    nodes = {("node", LEAK.resource): leaving.node} if status and status.gpu_verdicts else {}
    return Planned(world(EMPTY, [leaving], status, leak_nodes=nodes))


def stopped(report=None, *, stopped_ago=2, read_ago=1, node=None, **progress):
    reading = report and GpuSample(report, ago(read_ago))
    fields = draining(engine_stopped=True)
    fields["progress"] |= {"stopped_at": ago(stopped_ago), **progress}
    node = node or Node("node", has_evidence=True, reading=reading)
    if not node.has_evidence:
        fields["progress"]["intent"] = Intent(draining=True, serial=2)
    return pod("a", deadline=ago(-300), node=node, **fields)


def verdict(leaving):
    progress = plan(leaving).progress("a")
    return progress and progress.verdict


def test_the_gate_closes_in_the_first_write_unless_the_pod_has_to_serve_on():
    assert [each.closes_gate for each in plan(pod("a")).all(Record)] == [True]
    only_one = Planned(world(spec(), [pod("a", deadline=ago(-300))]))
    assert [each.closes_gate for each in only_one.all(Record)] == [False]


def test_the_drain_begins_once_the_pod_has_left_the_service():
    closed = {"gate": False, "gate_changed": ago(1), "progress": {"leaving_since": ago(1)}}
    assert plan(pod("a", **closed)).progress("a") is None
    assert plan(pod("a", ready=False, **closed)).progress("a").intent.draining


def test_an_intent_is_recorded_first_and_then_sent_until_the_sidecar_has_it():
    assert plan(pod("a", **draining(intent=Intent()))).names(SendIntent) == ["a"]
    assert plan(pod("a", **draining())).names(SendIntent) == []


def test_a_pod_is_deleted_only_when_drained():
    assert not plan(pod("a", **draining(load=Load(in_flight=1)))).all(DeletePod)
    assert not plan(pod("a", **draining())).all(DeletePod)
    assert plan(pod("a", **draining(drained=True))).names(DeletePod) == ["a"]


def test_a_silent_sidecar_gets_until_the_deadline():
    assert not plan(pod("a", **{**draining(since=300), "state": None})).all(DeletePod)
    [deletion] = plan(pod("a", **{**draining(since=311), "state": None})).all(DeletePod)
    assert deletion.event.reason == "DrainTimedOut"


def test_a_pod_that_never_had_a_node_needs_no_verdict():
    progress = {"leaving_since": NOW, "intent": Intent(draining=True)}
    [removal] = plan(pending("a", deadline=NOW, progress=progress)).all(RemoveFinalizer)
    assert removal.verdict is None


def test_a_clean_reading_counts_only_if_asked_for_after_the_engine_stopped():
    stale = stopped(GpuReport(devices=[CLEAN]), read_ago=3)
    assert verdict(stale) is None
    assert plan(stale).all(ReadGpus) == [ReadGpus("node", "nvidia.com/gpu")]
    assert verdict(stopped(GpuReport(devices=[CLEAN]))).outcome == "Released"


@pytest.mark.parametrize(
    ("report", "outcome", "words"),
    [
        (GpuReport(devices=[OURS]), "Leaked", "900 MiB in use, held by pid 7 (vllm"),
        (GpuReport(devices=[MOVED]), "Leaked", "pid 9 (lmcache, pod x)"),
        (GpuReport(devices=[Device(id="GPU-a", used_mib=5000)]), "Leaked", "no process"),
        (GpuReport(devices=[Device(id="GPU-a", error="GPU is lost")]), "Unverified", "GPU is lost"),
        (GpuReport(error="no answer"), "Unverified", "no answer"),
    ],
)
def test_anything_else_is_waited_for_and_then_called_what_it_is(report, outcome, words):
    assert verdict(stopped(report, stopped_ago=60)) is None
    found = verdict(stopped(report, stopped_ago=62))
    assert found.outcome == outcome
    assert words in found.message


def test_one_dirty_device_spoils_the_verdict():
    report = GpuReport(devices=[OURS, Device(id="GPU-b", used_mib=3)])
    assert verdict(stopped(report, stopped_ago=62, devices=["GPU-b", "GPU-a"])).outcome == "Leaked"


def test_a_successors_memory_is_no_leak():
    successor = Allocation(namespace="ns", pod="next", resource="nvidia.com/gpu", devices=["GPU-a"])
    report = GpuReport(devices=[MOVED], allocations=[successor])
    assert verdict(stopped(report, stopped_ago=62)).outcome == "Unverified"


def test_nor_does_it_become_one_beside_a_true_leak():
    both = ["GPU-a", "GPU-b"]
    successor = Allocation(namespace="ns", pod="next", devices=both)
    devices = [OURS, MOVED.model_copy(update={"id": "GPU-b"})]
    report = GpuReport(devices=devices, allocations=[successor])
    found = verdict(stopped(report, stopped_ago=62, devices=both))
    assert [leak.device for leak in found.leaks] == ["GPU-a"]


def test_on_a_shared_gpu_only_our_own_processes_count():
    assert verdict(stopped(GpuReport(devices=[MOVED]), devices=["GPU-a::1"])).outcome == "Released"
    assert verdict(stopped(GpuReport(devices=[OURS]), devices=["GPU-a::1"])) is None


def test_with_no_evidence_or_no_node_there_is_no_wait():
    assert verdict(stopped(node=Node("node"))).outcome == "Unverified"
    assert verdict(stopped(node=Node("node", exists=False))).outcome == "NodeGone"


@pytest.mark.parametrize(
    ("outcome", "reason", "released"),
    [
        ("Released", "GPUReleased", "True"),
        ("Leaked", "GPULeaked", "False"),
        ("Unverified", "GPUUnverified", "Unknown"),
        ("NodeGone", "NodeGone", "Unknown"),
    ],
)
def test_the_verdict_is_in_the_status_before_the_finalizer_goes(outcome, reason, released):
    leaks = [LEAK] if outcome == "Leaked" else None
    found = Verdict(
        pod="a", node="node", devices=["GPU-a"], outcome=outcome, message="m", time=NOW, leaks=leaks
    )
    first = plan(stopped(verdict=found), Status())
    assert (first.all(RemoveFinalizer), first.status.gpu_verdicts) == ([], [found])
    assert first.condition("GPUsReleased").status == released
    [removal] = plan(stopped(verdict=found), first.status).all(RemoveFinalizer)
    assert removal.verdict.reason == reason


def test_the_hold_ends_with_the_finalizer():
    assert not plan(pod("a", finalizer=False, deadline=NOW, **draining())).progress("a").intent.hold


def test_pods_of_a_deleted_deployment_are_still_let_go():
    found = Verdict(pod="a", node="node", devices=[], outcome="Released", message="m", time=NOW)
    fields = draining()
    fields["progress"] |= {"stopped_at": NOW, "verdict": found}
    orphan = pod("a", owned=False, deadline=NOW, **fields)
    assert Planned(world(None, [orphan])).names(RemoveFinalizer) == ["a"]


def leaked(**node):
    found = Verdict(
        pod="a",
        node="node",
        devices=["GPU-a"],
        outcome="Leaked",
        message="m",
        time=NOW,
        leaks=[LEAK],
    )
    leaving = stopped(verdict=found, on_leak="Taint", node=Node("node", has_evidence=True, **node))
    of = spec(replicas=0, gpu={"release": {"onLeak": "Taint"}})
    return Planned(
        world(
            of,
            [leaving],
            Status(gpu_verdicts=[found]),
            leak_nodes={("node", LEAK.resource): leaving.node},
        )
    )


def test_the_node_is_tainted_before_the_hold_ends():
    assert (leaked().all(TaintNode), leaked().all(RemoveFinalizer)) == (
        [TaintNode("node", (LEAK,), "a")],
        [],
    )
    [removal] = leaked(tainted_for=frozenset(["GPU-a"])).all(RemoveFinalizer)
    assert removal.verdict.message.endswith("the node is tainted")


def test_a_taint_that_is_not_allowed_holds_nothing_up():
    planned = leaked(taint_refusal="the chart forbids it")
    assert not planned.all(TaintNode)
    assert planned.all(RemoveFinalizer)[0].verdict.message.endswith(
        "not tainted: the chart forbids it"
    )


@pytest.mark.parametrize(("read_ago", "released"), [(1, "False"), (-1, "True")])
def test_a_leak_clears_only_on_a_later_clean_reading(read_ago, released):
    reading = GpuSample(GpuReport(devices=[CLEAN]), ago(read_ago))
    assert leaked(reading=reading).condition("GPUsReleased").status == released


def test_a_shared_gpu_whose_users_cannot_be_traced_is_not_released():
    for processes in ([], [GpuProcess(pid=1)]):
        report = GpuReport(devices=[Device(id="GPU-a", used_mib=40_000, processes=processes)])
        assert (
            verdict(stopped(report, stopped_ago=62, devices=["GPU-a::0"])).outcome == "Unverified"
        )


@pytest.mark.parametrize(("device", "released"), [(OURS, "False"), (MOVED, "Unknown")])
def test_a_successors_memory_does_not_keep_a_leak_standing(device, released):
    successor = Allocation(namespace="ns", pod="next", devices=["GPU-a"])
    reading = GpuSample(GpuReport(devices=[device], allocations=[successor]), ago(-1))
    assert leaked(reading=reading).condition("GPUsReleased").status == released


def test_after_an_api_server_outage_a_silent_pod_waits_for_kube_proxy_but_not_for_good():
    intent = Intent(hold=True, draining=True)
    state = SidecarState(intent=intent, serving=True, drained=True)
    progress = {"intent": intent, "leaving_since": NOW}
    drained = pod("a", gate=False, ready=False, state=state, progress=progress)
    seen = world(spec(replicas=0), [drained], routes_may_be_stale=True)
    assert Planned(seen).names(DeletePod) == []
    assert Planned(seen, now=ago(-225)).names(DeletePod) == ["a"]
    assert Planned(world(spec(replicas=0), [drained])).names(DeletePod) == ["a"]


def test_a_deleted_follower_is_draining_while_its_engine_has_requests():
    of = spec(elastic=ELASTIC, replicas=2)
    leader, follower = elastic_engine("L", of, ["a"], load=Load(in_flight=1))
    follower = changed(replace(follower, deadline=ago(-300)), intent=DRAINING, leaving_since=ago(5))
    phases = {
        each.pod: each.phase for each in Planned(world(of, [leader, follower])).status.leaving
    }
    assert phases == {"L": "Draining", "a": "Draining"}


def test_a_drained_pod_is_not_said_to_be_finishing_requests():
    assert plan(pod("a", **draining(drained=True))).status.leaving[0].blocked_by == "stopping"


def test_no_deadline_is_given_before_the_drains_start_is_on_record():
    only_one = Planned(world(spec(), [pod("a", deadline=ago(-300))]))
    assert only_one.status.leaving[0].deadline is None
