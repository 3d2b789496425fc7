"""From sidecars' reports to a size, and the hand-overs with the activator."""

from dataclasses import replace

import pytest

from llmscaler.api.sidecar import Intent, Load, SidecarState
from llmscaler.api.status import AutoscalingStatus, Low, Status
from llmscaler.engines import ENGINES
from llmscaler.plan.actions import CreateActivator, Scale, SetGate
from llmscaler.state.world import Node, Problem
from tests.builders import Planned, ago, pending, pod, spec, starting, world

QUERY = {"queries": [{"query": "q", "target": 10}]}
SLEEPY = {"minReplicas": 0, "idleSeconds": 60}
NO_ROOM = Problem("Unschedulable", "Insufficient nvidia.com/gpu")
WINDOW_OVER = Status(autoscaling=AutoscalingStatus(lows=[Low(replicas=1, since=ago(301))]))


def scaled(replicas, **policy):
    return spec(
        replicas=replicas, autoscaling={"maxReplicas": 8, "targetConcurrency": 10, **policy}
    )


def loaded(name, **load):
    return pod(name, state=SidecarState(intent=Intent(hold=True), serving=True, load=Load(**load)))


def activator(of, *, open_gate, upstreams=(), queued=0):
    intent = Intent(upstreams=list(upstreams))
    state = SidecarState(
        intent=intent, serving=True, load=Load(queued=queued, last_active=ago(900))
    )
    fields = {"gate": open_gate, "ready": open_gate, "finalizer": False, "node": Node("node")}
    return pod(
        "act", revision=of.activator_revision, state=state, progress={"intent": intent}, **fields
    )


def size(planned):
    return next((each.decision.to_replicas for each in planned.all(Scale)), None)


def test_a_burst_goes_straight_to_the_needed_size_with_its_reason():
    [action] = Planned(world(scaled(1), [loaded("a", in_flight=30, queued=15)])).all(Scale)
    assert action.decision.to_replicas == 5
    assert action.decision.reason == "45 requests in flight, for a target of 10 per rank"
    assert action.memory.decisions == [action.decision]


def test_capacity_that_is_still_starting_counts():
    pods = [pod("a", load=45), starting("b"), starting("c"), pending("d"), pending("e")]
    planned = Planned(world(scaled(5), pods))
    assert (size(planned), planned.condition("Autoscaling").status) == (None, "True")


def test_one_silent_pod_does_not_block_growth():
    pods = [pod("a", load=13), pod("b", load=13), pod("c", load=13), pod("silent", state=None)]
    assert size(Planned(world(scaled(4), pods))) == 5


def test_one_silent_pod_blocks_a_shrink_and_a_condition_says_so():
    planned = Planned(world(scaled(2), [pod("a"), pod("silent", state=None)], WINDOW_OVER))
    assert size(planned) is None
    assert planned.condition("Autoscaling").message == "not shrinking: no word from silent"


def test_a_brief_silence_keeps_the_window_but_a_long_one_restarts_it():
    silent = [pod("a", state=None), pod("b", state=None)]
    brief = Planned(world(scaled(2), silent, WINDOW_OVER)).status
    long = Planned(world(scaled(2), silent, brief), now=ago(-20)).status
    assert size(Planned(world(scaled(2), [pod("a"), pod("b")], brief))) == 1
    assert size(Planned(world(scaled(2), [pod("a"), pod("b")], long), now=ago(-20))) is None


def test_idle_is_a_valid_reading():
    assert size(Planned(world(scaled(7), [pod(name) for name in "abcdefg"], WINDOW_OVER))) == 1


def test_a_pod_that_cannot_be_scheduled_does_not_block_a_shrink_and_goes_first():
    pods = [pod("a"), pod("b"), pending("c", problem=NO_ROOM)]
    assert size(Planned(world(scaled(3), pods, WINDOW_OVER))) == 1
    assert Planned(world(scaled(2), pods)).victims == ["c"]


def test_the_largest_answer_wins():
    of = scaled(2, targetKvCachePercent=50, **QUERY)
    pods = [loaded(name, in_flight=15, kv_cache=0.9) for name in "ab"]
    assert size(Planned(world(of, pods, answers={"q": 0.0}))) == 4
    assert size(Planned(world(of, pods, answers={"q": 61.0}))) == 7


def test_a_query_with_no_answer_blocks_a_shrink_but_not_growth():
    def at(load):
        pods = [pod("a", load=load), pod("b")]
        return Planned(
            world(scaled(2, **QUERY), pods, WINDOW_OVER, answers={"q": "the result is nan"})
        )

    assert (size(at(0)), size(at(40))) == (None, 4)
    assert at(0).condition("Autoscaling").reason == "MissingData"


def test_a_gauge_frozen_after_its_requests_left_asks_for_nothing():
    pods = [loaded(name, kv_cache=1.0, waiting_in_engine=100) for name in "ab"]
    assert size(Planned(world(scaled(2, targetKvCachePercent=50), pods, WINDOW_OVER))) == 1


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["kv"], 2), (["gpu"], 2), (["kv", "gpu"], 2), ([], None)],
    ids=["new name", "old name", "both", "neither"],
)
def test_the_kv_cache_metric_is_read_under_either_name(names, expected):
    page = "".join(f'vllm:{name}_cache_usage_perc{{engine="0"}} 0.9\n' for name in names)
    kv_cache = ENGINES["vllm"].gauges(page, 1).kv_cache
    planned = Planned(
        world(scaled(1, targetKvCachePercent=50), [loaded("a", in_flight=1, kv_cache=kv_cache)])
    )
    assert size(planned) == expected
    assert planned.condition("Autoscaling").status == ("True" if names else "Unknown")
    idle = [loaded(name, kv_cache=kv_cache) for name in "abc"]
    shrunk = size(Planned(world(scaled(3, targetKvCachePercent=50), idle, WINDOW_OVER)))
    assert shrunk == (1 if names else None)


def test_gauges_of_removed_ranks_and_garbage_are_ignored():
    page = "".join(
        f'vllm:num_requests_waiting{suffix}{{engine="{rank}"}} {rank + 1}\n'
        for rank in range(3)
        for suffix in ("", "_by_reason")
    )
    read = ENGINES["vllm"].gauges
    assert read(page, 2).waiting == 3
    for garbage in ("<html>", "vllm:num_requests_waiting NaN", 'vllm:num_requests_waiting{a="} x'):
        assert read(garbage, 1).waiting is None


def test_it_stands_down_for_an_hpa():
    planned = Planned(world(scaled(1, **SLEEPY), [pod("a", load=99)], hpa="theirs"))
    assert (size(planned), planned.all(CreateActivator)) == (None, [])
    assert planned.condition("Autoscaling").reason == "HPAInCharge"


@pytest.mark.parametrize("never", [10**12, 2**63 - 1])
def test_an_idle_time_beyond_the_calendar_means_never(never):
    of, pods = scaled(1, minReplicas=0, idleSeconds=never), [loaded("a", last_active=ago(5))]
    planned = Planned(world(of, pods, activators=(activator(of, open_gate=False),)))
    assert (size(planned), planned.plan.due) == (None, None)


def test_it_sleeps_after_idle_seconds_even_inside_the_window():
    def after(seconds, catcher=True):
        of, pods = scaled(2, **SLEEPY), [loaded(name, last_active=ago(seconds)) for name in "ab"]
        return size(
            Planned(world(of, pods, activators=(activator(of, open_gate=False),) * catcher))
        )

    assert (after(59), after(61), after(61, catcher=False)) == (None, 0, None)


def test_a_model_that_is_loading_is_not_put_to_sleep_but_one_that_cannot_start_is():
    of = scaled(1, **SLEEPY)
    catcher = (activator(of, open_gate=True),)
    assert size(Planned(world(of, [starting("a", created=ago(600))], activators=catcher))) is None
    stuck = pending("a", created=ago(600), problem=NO_ROOM)
    assert size(Planned(world(of, [stuck], activators=catcher))) == 0


def test_the_last_engine_stays_in_the_service_until_the_activator_is_in_it():
    of, last = scaled(0, **SLEEPY), pod("last", progress={"leaving_since": ago(1)})
    before = Planned(world(of, [last], activators=(activator(of, open_gate=False),)))
    after = Planned(world(of, [last], activators=(activator(of, open_gate=True),)))
    assert [(each.pod.name, each.open) for each in before.all(SetGate)] == [("act", True)]
    assert [(each.pod.name, each.open) for each in after.all(SetGate)] == [("last", False)]


def test_asleep_is_healthy_and_a_held_request_wakes_it():
    of = scaled(0, **SLEEPY)
    asleep = Planned(world(of, activators=(activator(of, open_gate=True),)))
    assert (asleep.condition("Ready").status, asleep.condition("Ready").reason) == (
        "True",
        "Sleeping",
    )
    assert size(Planned(world(of, activators=(activator(of, open_gate=True, queued=1),)))) == 1


def test_on_waking_the_activator_is_given_the_engine_and_then_steps_out():
    of, engine = scaled(1, **SLEEPY), pod("a", load=1)
    waiting = activator(of, open_gate=True, queued=1)
    assert (
        Planned(world(of, [replace(engine, ready=False)], activators=(waiting,))).names(SetGate)
        == []
    )
    assert Planned(world(of, [engine], activators=(waiting,))).progress("act").intent.upstreams == [
        engine.ip
    ]
    told = activator(of, open_gate=True, upstreams=[engine.ip])
    assert Planned(world(of, [engine], activators=(told,))).names(SetGate) == ["act"]


def test_time_with_no_operator_does_not_count_towards_the_window():
    def after(seconds):
        memory = WINDOW_OVER.autoscaling.model_copy(update={"lows_checked": ago(seconds)})
        return size(Planned(world(scaled(2), [pod("a"), pod("b")], Status(autoscaling=memory))))

    assert (after(100), after(200)) == (1, None)


def test_a_sleeping_deployment_is_woken_for_an_hpa_and_stalls_when_paused():
    of = scaled(0, **SLEEPY)
    holding = (activator(of, open_gate=True, queued=3),)
    assert size(Planned(world(of, activators=holding, hpa="theirs"))) == 1
    paused = Planned(world(of.model_copy(update={"paused": True}), activators=holding))
    assert (paused.condition("Stalled").status, paused.condition("Stalled").reason) == (
        "True",
        "Paused",
    )
