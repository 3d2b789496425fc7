"""Dead engines, back-off, and the disruption budget."""

import pytest

from llmscaler.api.sidecar import Intent, Load, SidecarState
from llmscaler.plan.actions import ApplyBudget, CreateFollower, CreateLeader, Scale, SetGate
from llmscaler.state.pod_errors import problem_of
from llmscaler.state.world import Problem, RouterView
from tests.builders import (
    ELASTIC,
    NOW,
    Planned,
    ago,
    elastic_engine,
    pending,
    pod,
    spec,
    starting,
    world,
)


def frozen(name, seconds=301, load=0, **fields):
    """As any release's sidecar reports it: the time limit is the operator's to apply."""
    state = SidecarState(
        intent=Intent(hold=True),
        serving=True,
        stalled_since=ago(seconds),
        unresponsive=seconds >= 20,
        load=Load(in_flight=load),
    )
    return pod(name, state=state, **fields)


def plan(pods, **fields):
    return Planned(world(spec(replicas=len(pods), **fields), pods))


@pytest.mark.parametrize("healthy", ["", "a", "abc"])
def test_one_dead_engine_is_taken_out_and_replaced_at_once(healthy):
    planned = plan([frozen("dead"), *map(pod, healthy)])
    assert (planned.victims, len(planned.all(CreateLeader))) == (["dead"], 1)
    assert [each.pod for each in planned.status.recent_failures] == ["dead"]


def gates(planned):
    return {each.pod.name: each.open for each in planned.all(SetGate)}


@pytest.mark.parametrize("seconds", [21, 299])
def test_a_paused_engine_leaves_rotation_and_keeps_its_pod(seconds):
    planned = plan([frozen("paused", seconds, load=3), pod("a")])
    assert (gates(planned), planned.victims) == ({"paused": False}, [])
    assert (planned.all(CreateLeader), planned.status.recent_failures) == ([], None)
    reconciling = planned.condition("Reconciling")
    assert (reconciling.status, reconciling.reason) == ("True", "EngineUnresponsive")


def test_it_returns_when_it_moves_again_or_when_nothing_else_serves():
    out = {"gate": False, "ready": False}
    assert gates(plan([pod("moves", **out), pod("a")])) == {"moves": True}
    assert gates(plan([frozen("paused", 60, **out), pod("a")])) == {}
    assert gates(plan([frozen("paused", 60, **out), starting("a")])) == {"paused": True}
    assert gates(plan([frozen("paused", 60, **out), frozen("a", 13)])) == {"paused": True}


def test_the_only_engine_stays_in_rotation_but_is_not_called_ready():
    planned = plan([frozen("paused", 60)])
    assert (gates(planned), planned.condition("Ready").status) == ({}, "False")


@pytest.mark.parametrize(("is_final", "closes"), [(True, {}), (False, {"paused": False})])
def test_it_stays_in_a_router_that_could_not_take_it_back(is_final, closes):
    of = spec(replicas=2, routers=[{"type": "ascend", "service": "r", "role": "decode"}])
    noted = {"progress": {"routers": of.routers}}
    views = {of.routers[0]: RouterView(removal_is_final=is_final)}
    pods = [frozen("paused", 60, **noted), pod("a", **noted)]
    assert gates(Planned(world(of, pods, routers=views))) == closes


def test_the_time_limit_is_the_specs():
    of = spec(health={"unresponsiveSeconds": 45})
    victims = [Planned(world(of, [frozen("a", n, of=of)])).victims for n in (44, 45)]
    assert victims == [[], ["a"]]


def test_a_paused_new_engine_lets_no_old_one_go():
    new = spec(engine={"image": "new"})
    assert Planned(world(new, [pod("old"), frozen("new", 21, of=new)])).victims == []
    assert Planned(world(new, [pod("old"), pod("new", new)])).victims == ["old"]


def test_every_engine_that_has_lost_a_worker_is_replaced_at_once():
    of = spec(elastic={"minRanksPerEngine": 2, "maxRanksPerEngine": 2}, replicas=4)
    pods = [p for n in "LM" for p in elastic_engine(n, of, [n.lower()], lost_worker="rank 1 died")]
    planned = Planned(world(of, pods))
    assert planned.victims == ["L", "M", "l", "m"]
    assert [each.message for each in planned.status.recent_failures] == ["rank 1 died"] * 2


def test_a_fault_on_most_engines_removes_none_even_before_all_have_reported_it():
    planned = plan([frozen("a", 21), frozen("b", 14), frozen("c", 13), pod("d")])
    assert (planned.victims, planned.condition("Stalled").reason) == ([], "EnginesUnresponsive")


def test_the_last_to_recover_from_a_shared_fault_is_not_taken_for_dead():
    def after(seconds):
        state = SidecarState(intent=Intent(hold=True), serving=True, recovered_at=ago(seconds))
        of = spec(replicas=3, health={"unresponsiveSeconds": 30})
        pods = [frozen("last", 40, of=of), pod("a", of, state=state), pod("b", of, state=state)]
        return Planned(world(of, pods)).victims

    assert (after(1), after(16)) == ([], ["last"])


def test_if_it_lasts_they_are_replaced_one_at_a_time():
    assert len(plan([frozen(name) for name in "abc"]).victims) == 1
    assert plan([frozen("b"), frozen("c"), starting("new")]).victims == []


@pytest.mark.parametrize("seconds", [12, 21])
def test_a_stalled_engines_queue_is_not_demand(seconds):
    planned = plan([frozen("dead", seconds, load=500), pod("a")], autoscaling={"maxReplicas": 8})
    assert planned.all(Scale) == []


def test_repeated_failures_wait_longer_until_the_spec_changes():
    status = Planned(world(spec(), [pod("first", ended=True)])).status
    second = Planned(
        world(spec(), [pod("second", ended=True, end_message="evicted", created=NOW)], status)
    )
    assert not second.all(CreateLeader)
    assert second.condition("Stalled").message.endswith("the kubelet ended it: evicted")
    assert Planned(world(spec(), [], second.status), now=ago(-11)).all(CreateLeader)
    assert Planned(world(spec(engine={"image": "fixed"}), [], second.status)).all(CreateLeader)


def budget(of, pods):
    [action] = Planned(world(of, pods, min_available=None)).all(ApplyBudget)
    return action.min_available


def test_the_budget_allows_one_eviction_and_counts_pods_not_ranks():
    assert budget(spec(), [pod("a")]) == 0
    assert budget(spec(replicas=3), [pod("a"), pod("b"), starting("c")]) == 2
    two_per_pod = spec(replicas=4, elastic={**ELASTIC, "ranksPerPod": 2})
    assert budget(two_per_pod, elastic_engine("L", two_per_pod, ["a"])) == 1


def test_the_budget_gives_up_on_a_pod_that_cannot_start():
    def with_one_stuck_for(seconds):
        stuck = pending("c", created=ago(seconds), problem=Problem("Unschedulable", ""))
        return budget(spec(replicas=3), [pod("a"), pod("b"), stuck])

    assert (with_one_stuck_for(299), with_one_stuck_for(301)) == (2, 1)


@pytest.mark.parametrize(
    ("last_exit", "reason", "words"),
    [
        ({"reason": "OOMKilled"}, "OutOfMemory", "OOMKilled"),
        (
            {"message": "CUDA out of memory.\nRuntimeError: init failed"},
            "OutOfMemory",
            "CUDA out of",
        ),
        ({"message": "loading\nValueError: no such model"}, "CrashLoop", "no such model"),
    ],
)
def test_a_crash_loop_is_reported_with_the_engines_own_words(last_exit, reason, words):
    container = {
        "name": "engine",
        "restartCount": 1,
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"exitCode": 1, **last_exit}},
    }
    problem = problem_of({"containerStatuses": [container]})
    assert (problem.reason, words in problem.message) == (reason, True)


def test_an_unschedulable_pod_is_no_replacement_to_wait_for():
    stuck = pending("stuck", problem=Problem("Unschedulable", ""))
    assert len(plan([frozen("a"), frozen("b"), stuck]).victims) == 1


def test_no_engine_shrinks_for_one_that_may_not_start_yet():
    of = spec(elastic={"minRanksPerEngine": 2, "maxRanksPerEngine": 3}, replicas=4)
    engine = elastic_engine("L", of, ["a", "b"])
    status = Planned(world(of, [*engine, starting("M", of, ended=True)])).status
    planned = Planned(world(of, [*engine, starting("N", of, ended=True, created=NOW)], status))
    assert (planned.condition("Stalled").reason, planned.victims) == ("ReplacementBackOff", ["N"])


def test_followers_that_the_kubelet_refuses_are_backed_off_too():
    of = spec(elastic=ELASTIC, replicas=2)
    first, second = (starting(name, of, engine="L", ended=True, created=NOW) for name in "ab")
    status = Planned(world(of, [starting("L", of), first])).status
    planned = Planned(world(of, [starting("L", of), second], status))
    assert (planned.all(CreateFollower), planned.condition("Stalled").reason) == (
        [],
        "ReplacementBackOff",
    )
