"""A size that has failed twice is not tried again."""

from dataclasses import replace

from llmscaler.api.sidecar import Load, Resize
from llmscaler.plan.actions import ApplyBudget, CreateFollower, CreateLeader
from llmscaler.state.world import Problem
from tests.builders import (
    ELASTIC,
    Planned,
    after_the_scheduling_timeout,
    ago,
    elastic_engine,
    pending,
    spec,
    world,
)

THREE = spec(elastic=ELASTIC, replicas=3)
HOUR = 3600


def failed(name, *, still_serves=True, busy=0):
    """Ray lists the third rank, which never joined."""
    resize = Resize(target=3, phase="Failed", message="no", still_serves=still_serves, from_ranks=2)
    return elastic_engine(
        name, THREE, [f"{name}1", f"{name}2"], resize=resize, load=Load(in_flight=busy)
    )


def after_one_failure():
    return Planned(world(THREE, failed("A"))).status


def after_two_failures(**second):
    return Planned(world(THREE, failed("B", **second), after_one_failure()), now=ago(-HOUR))


def test_the_first_failure_replaces_the_engine():
    planned = Planned(world(THREE, failed("A")))
    assert (len(planned.all(CreateLeader)), planned.status.ready_replicas) == (1, 2)


def test_after_the_second_the_engine_keeps_serving_however_long_its_model_loads():
    planned = after_two_failures()
    assert (planned.all(CreateLeader), planned.victims) == ([], [])
    stalled = planned.condition("Stalled")
    assert (stalled.status, stalled.reason) == ("True", "ResizeFailed")
    assert "B stays at 2 ranks, as resizing to 3 has failed twice: no" in stalled.message


def test_an_engine_that_the_failure_killed_is_replaced_by_one_that_is_not_resized():
    planned = after_two_failures(still_serves=False)
    assert len(planned.all(CreateLeader)) == 1
    fresh = elastic_engine("C", THREE, ["c"])
    planned = Planned(world(THREE, fresh, planned.status), now=ago(-2 * HOUR))
    assert (planned.all(CreateFollower), planned.progress("C")) == ([], None)
    assert planned.condition("Stalled").reason == "ResizeFailed"


def test_it_is_not_reached_on_the_way_to_another_size():
    four = spec(elastic=ELASTIC, replicas=4)
    pods = elastic_engine("C", four, ["c"], spare=["d"])
    assert Planned(world(four, pods)).progress("C").intent.ranks == 3
    assert Planned(world(four, pods, after_two_failures().status)).progress("C") is None


def test_another_size_another_revision_or_the_next_day_tries_again():
    status = after_two_failures().status
    for wanted, hours in (
        (spec(elastic=ELASTIC, replicas=4), 2),
        (spec(elastic=ELASTIC, replicas=3, engine={"image": "mended"}), 2),
        (THREE, 25),
    ):
        assert Planned(world(wanted, failed("B"), status), now=ago(-hours * HOUR)).all(CreateLeader)


def test_pausing_forgets_nothing():
    status = after_two_failures().status
    paused = spec(elastic=ELASTIC, replicas=3, paused=True)
    assert len(Planned(world(paused, failed("B"), status)).status.failed_resizes) == 2


def test_a_size_that_was_reached_in_between_starts_afresh():
    grown = elastic_engine("B", THREE, ["b", "c"])
    assert Planned(world(THREE, grown, after_one_failure())).status.failed_resizes, "it is older"
    grown = [replace(each, created=ago(-1)) for each in grown]
    assert Planned(world(THREE, grown, after_one_failure()), ago(-9)).status.failed_resizes is None


def test_a_node_is_not_held_for_a_size_that_cannot_be_had():
    leader, *followers = elastic_engine("old", THREE, ["o"])
    displaced = [replace(leader, node=replace(leader.node, departing=True)), *followers]
    pods = [*displaced, *elastic_engine("new", THREE, ["n"])]
    planned = Planned(world(THREE, pods, after_two_failures().status, min_available=None))
    [budget] = planned.all(ApplyBudget)
    assert (planned.victims, len(pods) - budget.min_available) == ([], 1)


def test_a_pod_that_was_deleted_under_the_resize_does_not_count():
    *others, joiner = failed("A")
    pods = [*others, replace(joiner, deadline=ago(-60))]
    assert Planned(world(THREE, pods)).status.failed_resizes is None


def test_the_status_of_two_engines_that_stay_does_not_change_with_their_load():
    status = after_two_failures().status
    first, second = (
        Planned(world(THREE, [*failed("A", busy=a), *failed("B", busy=b)], status), ago(-HOUR))
        for a, b in ((0, 9), (9, 0))
    )
    assert (first.status, first.victims) == (second.status, [])


def test_a_failure_on_the_way_to_a_larger_size_starts_no_engine_and_frees_the_pending_pod():
    four = spec(elastic=ELASTIC, replicas=4)
    status = Planned(world(four, failed("A"))).status
    planned = Planned(world(four, [*failed("B"), pending("B3", four, engine="B")], status), ago(-9))
    assert (planned.all(CreateLeader), planned.victims) == ([], ["B3"])


def test_the_wait_for_room_is_not_forgotten_while_a_router_has_the_engine_isolated():
    leader, *followers = failed("A")
    waiting = pending("B", THREE, problem=Problem("Unschedulable", "Insufficient nvidia.com/gpu"))
    status = after_the_scheduling_timeout(world(THREE, [leader, *followers, waiting])).status
    pods = [replace(leader, isolated=True), *followers, waiting]
    assert Planned(world(THREE, pods, status)).status.rollout.no_room_since == ago(600)
