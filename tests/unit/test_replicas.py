"""Which pods are made, kept and chosen to leave."""

from llmscaler.api.sidecar import Intent
from llmscaler.api.status import Status
from llmscaler.plan.actions import ApplyService, CreateLeader, DeletePod, Record, SetGate
from llmscaler.state.world import LLMDeployment, Node, Problem, World
from tests.builders import (
    ELASTIC,
    Planned,
    after_the_scheduling_timeout,
    ago,
    pending,
    pod,
    refused,
    spec,
    starting,
    world,
)

OLD = spec(engine={"image": "old"})
NO_GPU = Problem("Unschedulable", "0/1 nodes are available: 1 Insufficient nvidia.com/gpu.")
DRAINING = {"leaving_since": ago(5), "intent": Intent(hold=True, draining=True)}


def test_a_new_deployment_gets_a_service_and_its_pods():
    planned = Planned(world(spec(replicas=3), service_port=None))
    assert len(planned.all(CreateLeader)) == 3
    assert planned.all(ApplyService) == [ApplyService(8000)]
    assert planned.condition("Reconciling").reason == "Starting"


def test_at_rest_nothing_is_written():
    pods = [pod("a"), pod("b", load=5)]
    status = Planned(world(spec(replicas=2), pods)).status
    later = Planned(world(spec(replicas=2), pods, status), now=ago(-3600))
    assert (later.plan.actions, later.plan.waiting) == ((), False)
    assert later.condition("Ready").status == "True"


def test_victims_are_pods_that_never_became_ready_and_then_the_least_loaded():
    pods = [
        pod("busy", load=9),
        pod("idle"),
        starting("loading"),
        pending("unplaced"),
        pod("some", load=2),
    ]
    chosen = [Planned(world(spec(replicas=size), pods)).victims for size in (4, 3, 2, 1)]
    assert chosen == [
        ["unplaced"],
        ["loading", "unplaced"],
        ["idle", "loading", "unplaced"],
        ["idle", "loading", "some", "unplaced"],
    ]


def test_a_silent_pod_counts_as_busy():
    assert Planned(world(spec(), [pod("silent", state=None), pod("b", load=50)])).victims == ["b"]


def test_a_victim_stays_the_victim_when_load_shifts():
    pods = [pod("victim", load=9, progress=DRAINING, gate=False, ready=False), pod("idle")]
    planned = Planned(world(spec(), pods))
    assert planned.victims == []
    assert planned.progress("victim") is None


def test_a_drain_is_taken_back_rather_than_a_new_pod_started():
    pods = [pod("a"), pod("b", progress=DRAINING, gate=False, ready=False)]
    planned = Planned(world(spec(replicas=2), pods))
    assert not planned.progress("b").intent.draining
    assert not planned.all(CreateLeader)


def test_a_deleted_pod_is_replaced_at_once():
    assert len(Planned(world(spec(), [pod("a", deadline=ago(-300))])).all(CreateLeader)) == 1


def test_the_last_gate_stays_open_until_a_replacement_serves():
    last = pod("last", deadline=ago(-300), progress={"leaving_since": ago(5)})
    assert Planned(world(spec(), [last, starting("next")])).names(SetGate) == []
    assert Planned(world(spec(), [last, pod("next")])).names(SetGate) == ["last"]


def test_the_last_pod_does_not_wait_for_a_replacement_that_is_refused():
    last = pod("last", deadline=ago(-300), progress={"leaving_since": ago(5)})
    refusal = refused(spec(), "the namespace is being terminated")
    assert Planned(world(spec(), [last], pod_rejections=refusal)).names(SetGate) == ["last"]


def test_the_last_gate_closes_when_the_size_is_zero():
    last = pod("last", progress={"leaving_since": ago(1)})
    assert Planned(world(spec(replicas=0), [last])).names(SetGate) == ["last"]


def test_the_gate_follows_the_inference_probe():
    loaded = pod("a", gate=None, ready=False)
    restarted = starting("b", gate=True)
    gates = Planned(world(spec(replicas=3), [loaded, restarted, starting("c")])).all(SetGate)
    assert {(each.pod.name, each.open) for each in gates} == {("a", True), ("b", False)}


def test_a_rollout_surges_by_one_and_keeps_old_pods_until_new_ones_serve():
    new, old = spec(replicas=2), [pod("old-1", OLD), pod("old-2", OLD, load=1)]
    first = Planned(world(new, old))
    assert (len(first.all(CreateLeader)), first.victims) == (1, [])
    loading = Planned(world(new, [*old, starting("new")]))
    assert (loading.all(CreateLeader), loading.victims) == ([], [])
    assert Planned(world(new, [*old, pod("new")])).victims == ["old-1"]


def test_a_full_cluster_gives_up_one_old_pod_but_never_the_last():
    waiting = pending("new", problem=NO_GPU)
    old = [pod("old-1", OLD), pod("old-2", OLD, load=1)]
    assert Planned(world(spec(replicas=2), [*old, waiting])).victims == []
    assert after_the_scheduling_timeout(world(spec(replicas=2), [*old, waiting])).victims == [
        "old-1"
    ]
    alone = after_the_scheduling_timeout(world(spec(), [old[0], waiting]))
    assert alone.victims == []
    assert "set rollout.maxUnavailable to 1" in alone.condition("Stalled").message


def test_an_explicit_max_unavailable_is_obeyed():
    pods = [pod("old-1", OLD), pod("old-2", OLD, load=1), pending("new", problem=NO_GPU)]
    assert (
        after_the_scheduling_timeout(
            world(spec(replicas=2, rollout={"maxUnavailable": 0}), pods)
        ).victims
        == []
    )
    in_place = Planned(world(spec(rollout={"maxSurge": 0, "maxUnavailable": 1}), pods[:1]))
    assert (in_place.victims, in_place.all(CreateLeader)) == (["old-1"], [])


def test_fields_that_shape_no_pod_roll_nothing():
    changed = spec(service={"port": 80}, rollout={"maxSurge": 5})
    planned = Planned(world(changed, [pod("a")], service_port=80))
    assert planned.condition("Ready").status == "True"


def test_on_a_departing_node_the_replacement_starts_first():
    cordoned = pod("a", node=Node("node", departing=True, has_evidence=True))
    first = Planned(world(spec(), [cordoned]))
    assert (len(first.all(CreateLeader)), first.victims) == (1, [])
    assert Planned(world(spec(), [cordoned, pod("b")])).victims == ["a"]


def test_a_paused_deployment_is_not_scaled():
    planned = Planned(world(spec(paused=True), [pod("a"), pod("b")]))
    assert planned.victims == []
    assert planned.condition("Stalled").reason == "Paused"


def test_an_unreadable_spec_deletes_nothing():
    seen = World(
        "ns",
        "llm",
        LLMDeployment(1, None, Status(), Problem("InvalidSpec", "model: missing")),
        (pod("a"),),
    )
    planned = Planned(seen)
    assert (planned.victims, planned.all(DeletePod)) == ([], [])
    assert planned.condition("Stalled").message == "model: missing"


def test_a_rejected_pod_is_reported_and_retried_slowly():
    def after(seconds):
        rejection = refused(spec(), "exceeded quota")
        return Planned(world(spec(), pod_rejections=rejection), now=ago(-seconds))

    assert after(1).condition("Stalled").message == "exceeded quota"
    assert (len(after(1).all(CreateLeader)), len(after(11).all(CreateLeader))) == (0, 1)


def test_a_slow_start_is_reported_at_its_deadline():
    assert (
        Planned(world(spec(), [starting("a", created=ago(1799))])).condition("Stalled").status
        == "False"
    )
    late = Planned(world(spec(), [starting("a", created=ago(1801))]))
    assert (late.condition("Stalled").status, late.condition("Stalled").reason) == (
        "True",
        "StartupTimeout",
    )


def test_without_a_surge_a_large_engine_starts_once_small_ones_have_made_room():
    def starts(old):
        wanted = spec(replicas=8, elastic={"maxRanksPerEngine": 4}, rollout={"maxSurge": 0})
        return len(Planned(world(wanted, [pod(f"old{n}") for n in range(old)])).all(CreateLeader))

    assert (starts(8), starts(4)) == (0, 1)


def test_many_small_old_engines_do_not_block_a_rollout():
    old = [pod(f"old-{number}") for number in range(4)]
    planned = Planned(world(spec(replicas=4, elastic=ELASTIC), old))
    assert (len(planned.all(CreateLeader)), planned.victims) == (1, [])


def test_a_size_beyond_the_cluster_does_not_block_a_rollout():
    pods = [
        pod("old-1", OLD),
        pod("old-2", OLD, load=1),
        *(pending(n, problem=NO_GPU) for n in "abc"),
    ]
    assert after_the_scheduling_timeout(world(spec(replicas=4), pods)).victims == ["old-1"]


def test_an_evicted_last_pod_serves_on_while_its_replacement_waits_for_a_node():
    def gates(departing):
        node = Node("node", departing=departing, has_evidence=True)
        last = pod("last", node=node, deadline=ago(-300), progress={"leaving_since": ago(5)})
        return Planned(world(spec(), [last, pending("next", problem=NO_GPU)])).names(SetGate)

    assert (gates(departing=True), gates(departing=False)) == ([], ["last"])


def test_a_pod_on_a_dead_node_is_no_capacity():
    pods = [pod("dead", OLD, state=None, ready=False), pod("live", OLD)]
    assert Planned(world(spec(replicas=2, rollout={"maxUnavailable": 1}), pods)).victims == ["dead"]


def test_a_pod_that_a_dead_node_never_ends_is_forgotten():
    stuck = pod("stuck", state=None, finalizer=False, deadline=ago(31), progress=DRAINING)
    assert Planned(world(spec(), [pod("a"), stuck])).condition("Ready").status == "True"


def test_an_old_engine_that_is_not_in_the_service_does_not_stand_in_for_one_that_is():
    old = spec(model="old")
    just_loaded = starting("loaded", old, containers_ready=True, state=None)
    pods = [pod("serves", old), just_loaded, starting("new")]
    assert "serves" not in Planned(world(spec(), pods)).victims


def test_a_stalled_rollout_keeps_its_surge_when_nodes_are_cordoned():
    wanted, cordoned = spec(replicas=3), Node("node", departing=True, has_evidence=True)
    pods = [pod(name, OLD, node=cordoned) for name in "abc"]
    pods.append(starting("new", problem=Problem("CrashLoop", "it exited")))
    planned = Planned(world(wanted, pods, revisions=(OLD.revision,), served=OLD.revision))
    assert (planned.all(CreateLeader), planned.victims) == ([], [])


def test_an_evicted_last_pod_serves_on_while_one_of_an_earlier_spec_enters_the_service():
    evicted = pod("a", OLD, deadline=ago(-400))
    entering = pod("b", spec(model="earlier"), ready=False)
    crashing = starting("c", problem=Problem("CrashLoop", "it exited"))
    seen = world(
        spec(), [evicted, entering, crashing], revisions=(OLD.revision,), served=OLD.revision
    )
    assert not [each.pod.name for each in Planned(seen).all(Record) if each.closes_gate]


def test_an_old_engine_that_makes_way_for_a_larger_one_is_not_made_again():
    wanted = spec(replicas=2, elastic=ELASTIC)
    pods = [pod("a", OLD), pod("b", OLD), pending("c", wanted, problem=NO_GPU)]
    seen = world(wanted, pods, revisions=(OLD.revision,), served=OLD.revision)
    planned = after_the_scheduling_timeout(seen)
    assert (len(planned.victims), planned.all(CreateLeader)) == (1, [])


def test_engines_that_crash_on_waking_leave_as_repairs_take_their_place():
    pods = [starting(name, problem=Problem("CrashLoop", "it exited")) for name in "abc"]
    seen = world(spec(replicas=3), pods, revisions=(OLD.revision,), served=OLD.revision)
    planned = Planned(seen)
    assert (len(planned.victims), len(planned.all(CreateLeader))) == (2, 3)


def test_a_drain_is_not_taken_back_on_a_dead_node_whose_containers_still_read_as_ready():
    wanted, dead = spec(rollout={"maxSurge": 0}), Node("node", departing=True)
    lost = pod("a", wanted, node=dead, state=None, gate=False, ready=False, progress=DRAINING)
    assert len(Planned(world(wanted, [lost])).all(CreateLeader)) == 1


def test_the_allowance_is_not_taken_again_from_what_repair_has_brought_up():
    wanted = spec(replicas=3, rollout={"maxUnavailable": 1})
    stored = {"revisions": (OLD.revision,), "served": OLD.revision}
    pods = [pending("new", wanted, problem=NO_GPU)]
    status = Planned(world(wanted, pods, **stored), now=ago(600)).status
    pods += [pod("a", OLD), pod("b", OLD)]
    assert Planned(world(wanted, pods, status, **stored)).victims == []


def test_a_repair_goes_on_waiting_for_a_node_if_nothing_has_had_room():
    wanted = spec(replicas=2, rollout={"maxUnavailable": 1})
    pods = [pending("new", wanted, problem=NO_GPU), pending("repair", OLD, problem=NO_GPU)]
    seen = world(wanted, pods, revisions=(OLD.revision,), served=OLD.revision)
    assert after_the_scheduling_timeout(seen).victims == []
