"""GPUs that hold no rank, in a pod that stays."""

from dataclasses import replace

import pytest

from llmscaler.api.gpus import Allocation
from llmscaler.api.sidecar import Intent, Placement, SidecarState
from llmscaler.plan.actions import CreateFollower, ReadGpus, Record
from llmscaler.state.world import Node
from tests.builders import (
    ELASTIC,
    NOW,
    Planned,
    ago,
    changed,
    elastic_engine,
    pod,
    reading,
    spec,
    world,
)

ONE_POD = {**ELASTIC, "ranksPerPod": 4}
DEVICES = ["a", "b", "c", "d"]


def gpus(busy, **options):
    return reading({name: 70_000 if n < busy else 3 for n, name in enumerate(DEVICES)}, **options)


def engine(ranks, node, lingering=(), **progress):
    ip, intent = "10.2.0.1", Intent(hold=node.has_evidence, ranks=ranks)
    placement = Placement(rank_ips=[ip] * ranks, node_ips=[ip], gpus=4, lingering_ips=lingering)
    state = SidecarState(intent=intent, serving=True, placement=placement)
    progress = {"intent": intent, "devices": DEVICES, "ranks": ranks, **progress}
    return pod("L", spec(elastic=ONE_POD), ip=ip, node=node, state=state, progress=progress)


def at(replicas, leader):
    return Planned(world(spec(elastic=ONE_POD, replicas=replicas), [leader], min_available=0))


def grows(leader):
    progress = at(4, leader).progress("L")
    return bool(progress and progress.intent.ranks == 4)


def verdict(leader):
    events = [each.event for each in at(3, leader).all(Record) if each.event]
    return events[0].reason if events else None


def test_a_pod_with_room_grows_without_a_follower():
    assert grows(engine(2, gpus(2)))
    assert not at(4, engine(2, gpus(2))).all(CreateFollower)


def test_a_growth_does_not_go_by_a_page_from_before_the_engine_started():
    leader = engine(2, gpus(2, max_age_seconds=30))
    assert not grows(replace(leader, gate_changed=ago(29)))
    assert grows(replace(leader, gate_changed=ago(30)))


def test_nor_by_one_from_before_a_follower_lost_its_rank():
    def grows_after(seconds):
        of = spec(elastic=ELASTIC, replicas=3)
        *pods, spare = elastic_engine("L", of, ["a"], spare=["b"])
        page = reading({"GPU-b": 3}, max_age_seconds=30)
        spare = replace(spare, gate=False, gate_changed=ago(seconds), node=page)
        return Planned(world(of, [*pods, spare])).progress("L") is not None

    assert (grows_after(29), grows_after(30)) == (False, True)


def test_a_loss_of_ranks_is_noted_before_any_growth():
    leader = changed(engine(3, gpus(3)), ranks=4)
    progress = at(4, leader).progress("L")
    assert (progress.ranks, progress.vacated_at, progress.intent.ranks) == (3, NOW, 3)


@pytest.mark.parametrize(
    ("leader", "reason"),
    [
        (engine(3, gpus(3), vacated_at=ago(2)), "RankGPUReleased"),
        (engine(3, gpus(3, asked_at=ago(3)), vacated_at=ago(2)), None),
        (engine(3, gpus(3, max_age_seconds=30), vacated_at=ago(20)), None),
        (engine(3, gpus(3), ["10.2.0.1"], vacated_at=ago(2)), None),
        (engine(3, gpus(4), vacated_at=ago(59)), None),
        (engine(3, gpus(4), vacated_at=ago(60)), "RankGPULeaked"),
        (engine(3, reading({}, error="down"), vacated_at=ago(59)), None),
        (engine(3, reading({}, error="down"), vacated_at=ago(60)), "RankGPUUnverified"),
        (engine(3, Node("node"), vacated_at=ago(2)), "RankGPUUnverified"),
    ],
)
def test_only_fresh_evidence_releases_and_growth_waits_for_a_verdict(leader, reason):
    assert verdict(leader) == reason
    assert not grows(leader)
    assert at(3, leader).condition("GPUsReleased").status == "Unknown"


def test_a_zombie_is_named_within_seconds_and_keeps_being_read():
    planned = at(4, engine(3, gpus(4, asked_at=ago(1)), vacated_at=ago(6)))
    stalled = planned.condition("Stalled")
    assert (stalled.status, stalled.reason) == ("True", "GPUInUse")
    assert "4 GPUs are in use, but its ranks need 3" in stalled.message
    assert planned.all(ReadGpus)


def test_a_leak_stands_until_the_gpu_reads_clean():
    leader = engine(3, gpus(4), vacated_at=ago(60))
    leader = replace(leader, progress=at(3, leader).progress("L"))
    assert (at(3, leader).condition("GPUsReleased").status, verdict(leader)) == ("False", None)
    for blind in (reading({}, error="down"), Node("node", has_evidence=True)):
        unseen = replace(leader, node=blind)
        assert (verdict(unseen), grows(unseen)) == (None, False)
    assert verdict(replace(leader, node=gpus(3))) == "RankGPUReleased"


@pytest.mark.parametrize(
    "node", [Node("node", has_evidence=True), gpus(4, asked_at=ago(10)), reading({}, error="down")]
)
def test_a_leak_outlasts_a_restart_and_a_late_or_failed_reading(node):
    leader = engine(3, gpus(4), vacated_at=ago(90))
    leader = replace(leader, progress=at(3, leader).progress("L"), node=node)
    assert (verdict(leader), grows(leader)) == (None, False)


def test_where_nothing_reads_the_gpus_a_leak_ends_with_the_actor_that_showed_it():
    leader = engine(3, Node("node"), ["10.2.0.1"], vacated_at=ago(60))
    assert verdict(leader) == "RankGPULeaked"
    freed = replace(engine(3, Node("node")), progress=at(3, leader).progress("L"))
    assert verdict(freed) == "RankGPUUnverified"


def test_a_vacancy_is_not_given_up_before_anyone_has_looked():
    leader = engine(3, Node("node", has_evidence=True), vacated_at=ago(600))
    assert (verdict(leader), grows(leader)) == (None, False)
    assert at(3, leader).all(ReadGpus)


def test_a_pod_that_waited_long_for_a_node_is_looked_at_before_it_is_grown_onto():
    def grows_onto_follower(admitted, **report):
        shape = spec(elastic=ELASTIC, replicas=3)
        *others, new = elastic_engine("L", shape, ["a"], spare=["b"])
        node = reading({"GPU-b": 70_000}, asked_at=ago(1), **report)
        new = replace(changed(new, devices=None), node=node, admitted=admitted)
        return Planned(world(shape, [*others, new])).progress("L") is not None

    listed = [Allocation(namespace="ns", pod="b", devices=["GPU-b"])]
    assert not grows_onto_follower(ago(2))
    assert not grows_onto_follower(ago(60), allocations=listed)
    assert grows_onto_follower(ago(60))


def test_growth_needs_a_recent_reading_but_goes_ahead_where_none_can_be_had():
    assert not grows(engine(2, gpus(2, asked_at=ago(60))))
    assert grows(engine(2, Node("node")))
    assert grows(engine(2, reading({}, asked_at=ago(20), error="down")))
    assert not grows(engine(2, reading({}, asked_at=ago(600), error="down")))
