"""`autoscaling.latency`, by what it does to the modelled cluster of `llmscaler simulate`."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from llmscaler.api.sidecar import Load
from llmscaler.api.spec import Spec
from llmscaler.api.traffic import Arrivals, Effort, Target
from llmscaler.plan.autoscaling.demand import Demand, Reading
from llmscaler.plan.autoscaling.targets import to_store
from llmscaler.protocol.latency import is_on_time, next_in_line
from llmscaler.simulator.autoscaler import Autoscaler
from llmscaler.simulator.cluster import Cluster
from llmscaler.simulator.engine import Profile, Request
from llmscaler.simulator.replay import DEFAULT_TARGET, Arrival, replay

NOW = datetime(2026, 1, 5, tzinfo=UTC)
LATENCY = {"firstTokenSeconds": 2, "perTokenSeconds": 0.05}
# Eight slots, and 20 tokens a second in each: with replies of 100, 1.6 requests a second.
SLOTS = Profile(0.05, 0, 0, 0, 0, max_requests=8)


def steady(rate, seconds, begins=0, prompt=1000, output=200):
    dice, now = random.Random(begins), begins
    while (now := now + dice.expovariate(rate)) < begins + seconds:
        yield Arrival(now, *(round(n * dice.uniform(0.2, 1.8)) for n in (prompt, output)))


def run(trace, profile=None, replicas=1, start=45, balancer=True, **policy):
    policy = {"maxReplicas": 20, "latency": LATENCY} | policy
    fields = {"replicas": replicas, "autoscaling": policy, "balancer": {} if balancer else None}
    spec = Spec.model_validate({"model": "m", **fields})
    scaler, cluster = Autoscaler(spec, NOW), Cluster(profile or Profile(), spec.balancer, start, 0)
    return replay(list(trace), cluster, replicas, scaler, DEFAULT_TARGET), scaler.latency


def late_share(result, since):
    judged = [
        ok for r, ok in zip(result.requests, result.on_time, strict=True) if r.arrived > since
    ]
    return judged.count(False) / len(judged)


def test_an_idle_engine_takes_as_long_as_its_costs_add_up_to():
    result, _ = run([Arrival(0, 4096, 101)], Profile(0.01, 0.001, 0, 1e-4, 0), balancer=False)
    [request] = result.requests
    assert (request.first_token, request.ended) == pytest.approx((0.4296, 0.4296 + 1.1))


@pytest.mark.parametrize("balancer", [True, False])
def test_the_costs_are_learned_from_traffic_alone(balancer):
    _, status = run(steady(8, 300), Profile(0.02, 2e-4, 0, 4e-5, 0), 2, balancer=balancer)
    costs = status.costs
    learned = costs.step_seconds, costs.token_seconds, 4 * costs.byte_seconds, costs.reply_tokens
    assert learned == pytest.approx((0.02, 2e-4, 4e-5, 200), rel=0.2)


@pytest.mark.parametrize("balancer", [True, False])
def test_a_backlog_orders_no_pods_that_would_come_too_late(balancer):
    trace = list(steady(3.2, 600, output=100))
    chasing, _ = run(trace, SLOTS, balancer=balancer, latency=None, targetConcurrency=8)
    result, status = run(trace, SLOTS, balancer=balancer)
    assert max(result.held) <= 4 < 7 <= max(chasing.held)
    assert (status.costs.batch, status.costs.is_batch_known) == (8, True)
    assert late_share(result, since=300) < 0.08


def test_it_follows_the_load_down_to_zero_and_wakes():
    trace = [*steady(25, 300), *steady(2, 900, 300), *steady(1, 60, 2200)]
    result, _ = run(trace, replicas=6, minReplicas=0)
    assert (result.held[280] >= 4, result.held[1190] <= 2, result.held[2100]) == (True, True, 0)
    assert result.refused == 0


@pytest.mark.parametrize(
    ("latency", "cause"),
    [
        ({"firstTokenSeconds": 2, "perTokenSeconds": 0.005}, "idle engine"),
        ({"firstTokenSeconds": 0.001}, "twice"),
    ],
)
def test_a_target_that_no_size_meets_is_reported_and_not_chased(latency, cause):
    result, status = run(steady(5, 1500), latency=latency, balancer=False)
    assert cause in status.problem
    assert max(result.held) <= 4


def test_in_an_overload_most_are_on_time_and_none_waits_long():
    trace = [*steady(4, 120), *steady(12, 20, 120), *steady(4, 120, 140)]
    in_order, _ = run(trace, maxReplicas=1, latency=None)
    result, _ = run(trace, maxReplicas=1)
    assert 1 - result.attainment < 0.7 * (1 - in_order.attainment)
    assert (result.refused, result.first_token_seconds()[-1] < 35) == (0, True)


@pytest.mark.parametrize(
    ("waits", "expected"),
    [
        ((1, 0.5), (0, True)),
        ((9, 5, 1, 0.5, 0.2), (3, True)),
        ((9, 5), (0, True)),
        ((31, 1), (0, False)),
    ],
)
def test_what_can_still_be_on_time_goes_first_until_another_has_waited_long(waits, expected):
    order = [Request(-wait, prompt=10 if wait == 0.5 else 99, output=1) for wait in waits]
    assert next_in_line(DEFAULT_TARGET, order, 0) == expected
    assert next_in_line(None, order, 0) == (0, False)


def test_the_rule_for_being_on_time():
    target = Target(first_token_seconds=2, per_token_seconds=0.05)
    cases = [(2, 6, 100), (2.01, 1, 100), (0, 6.01, 100)]
    assert [is_on_time(target, *each) for each in cases] == [True, False, False]


@pytest.fixture(scope="module")
def learned():
    return run(steady(10, 120), replicas=2)[1]


def watch(demand, revision, efforts):
    policy = Spec.model_validate(
        {"model": "m", "autoscaling": {"maxReplicas": 9, "latency": LATENCY}}
    )
    for tick, effort in enumerate(efforts):
        arrivals = Arrivals(requests=1e6 + 80 * tick, size=4e9 + 320_000 * tick)
        loads = {"pod": Load(arrivals=arrivals, effort=effort)}
        reading = Reading(policy.autoscaling, revision, loads, loads, 3, True, None)
        demand.observe(reading, NOW + timedelta(seconds=4 * tick))
    return demand.status


def test_a_restarted_operator_sizes_by_what_was_stored(learned):
    status = watch(Demand(learned), learned.revision, [None] * 3)
    assert (status.costs, status.requests_per_second) == (learned.costs, 20)
    assert status.replicas_needed in (3, 4)
    assert watch(Demand(), "", [None] * 3).replicas_needed is None


def test_another_engine_is_learned_anew_while_the_old_costs_stand_in(learned):
    # Steps of a tenth of a second, with nothing else to them.
    def effort(samples):
        products = [100, 0, 0, 10, 0, 0, 0, 0, 0, 0, 0, 0]
        totals = {"samples": samples, "requests": samples, "tokens": 50 * samples}
        return Effort(products=[samples * each for each in products], most_running=4, **totals)

    demand = Demand(learned)
    assert watch(demand, "new", [effort(1), effort(9)]).costs == learned.costs
    costs = watch(Demand(learned), "new", [effort(1), effort(40)]).costs
    assert (costs.step_seconds, costs.byte_seconds, costs.batch) == (pytest.approx(0.1), 0, 8)


def test_the_status_is_not_rewritten_for_every_request(learned):
    def after(seconds, **changes):
        time = learned.time + timedelta(seconds=seconds)
        return to_store(learned.model_copy(update={"time": time, **changes}), learned) != learned

    assert [after(4, message="other"), after(60, message="other"), after(600)] == [
        False,
        True,
        False,
    ]
    assert after(4, replicas_needed=99)
