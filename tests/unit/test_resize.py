"""The planner's side of an in-place resize."""

from dataclasses import replace

import pytest

from llmscaler.api.sidecar import Intent, Load, Resize, SidecarState
from llmscaler.plan.actions import CreateFollower, CreateLeader, DeletePod, SendIntent
from llmscaler.state.world import Problem
from tests.builders import (
    ELASTIC,
    Planned,
    after_the_scheduling_timeout,
    ago,
    changed,
    elastic_engine,
    pending,
    pod,
    spec,
    starting,
    world,
)

SHAPE = spec(elastic=ELASTIC)


def at(replicas, pods):
    return Planned(world(spec(elastic=ELASTIC, replicas=replicas), pods))


def asked(planned, leader="L"):
    progress = planned.progress(leader)
    return progress and progress.intent.ranks


def unrouted(follower):
    follower = changed(follower, leaving_since=ago(5), intent=Intent(hold=True, draining=True))
    return replace(follower, gate=False, ready=False)


def test_followers_wait_for_the_leaders_address():
    assert not at(3, [pending("L", SHAPE)]).all(CreateFollower)
    assert len(at(3, [starting("L", SHAPE)]).all(CreateFollower)) == 2


def test_growth_waits_until_ray_shows_the_new_gpus():
    engine = elastic_engine("L", SHAPE, ["a"])
    assert asked(at(3, [*engine, starting("b", SHAPE, engine="L")])) is None
    assert asked(at(3, elastic_engine("L", SHAPE, ["a"], spare=["b"]))) == 3


def test_growth_goes_ahead_without_a_pod_that_cannot_be_scheduled():
    stuck = pending("c", SHAPE, engine="L", problem=Problem("Unschedulable", "no room"))
    assert asked(at(4, [*elastic_engine("L", SHAPE, ["a"], spare=["b"]), stuck])) == 3


def test_no_growth_while_a_dying_pod_is_still_in_ray():
    leader, a, b, dying = elastic_engine("L", SHAPE, ["a"], spare=["b", "dying"])
    assert asked(at(3, [leader, a, b, replace(dying, deadline=ago(-60))])) is None


def test_a_shrink_takes_the_pod_with_the_highest_rank_whatever_its_name():
    planned = at(3, elastic_engine("L", SHAPE, ["c", "a", "b"]))
    assert (asked(planned), planned.victims) == (3, ["b"])


def test_a_pod_that_holds_a_rank_is_never_deleted_however_long_it_takes():
    leader, a, b = elastic_engine("L", SHAPE, ["a", "b"], asked=2)
    seen = world(spec(elastic=ELASTIC, replicas=2), [leader, a, unrouted(b)])
    assert not Planned(seen, now=ago(-86_400)).all(DeletePod)


def test_a_long_shrink_gives_no_head_start_on_the_deadline_of_the_whole_engine():
    leader, a, b = elastic_engine("L", SHAPE, ["a", "b"], asked=2)
    assert not at(0, [leader, a, changed(unrouted(b), leaving_since=ago(400))]).all(DeletePod)


def test_an_emptied_pod_is_deleted_once_it_has_heard_that_it_is_empty():
    leader, a, b = elastic_engine("L", SHAPE, ["a"], spare=["b"])
    planned = at(2, [leader, a, unrouted(b)])
    assert (asked(planned, "b"), planned.all(DeletePod)) == (0, [])
    b = replace(unrouted(b), progress=planned.progress("b"))
    assert not at(2, [leader, a, b]).all(DeletePod)
    b = replace(b, state=SidecarState(intent=b.progress.intent))
    assert at(2, [leader, a, b]).names(DeletePod) == ["b"]
    assert asked(at(3, [leader, a, b]), "b") is None


def test_a_spare_pod_is_kept_while_a_resize_might_still_use_it():
    leader, a, b = elastic_engine(
        "L", SHAPE, ["a"], spare=["b"], resize=Resize(target=3, phase="Calling")
    )
    assert asked(at(2, [leader, a, unrouted(b)]), "b") is None


def test_a_state_that_answers_an_earlier_intent_proves_nothing():
    earlier = Intent(hold=True, ranks=2, serial=-2)
    leader, a, b = elastic_engine("L", SHAPE, ["a"], spare=["b"], intent=earlier)
    assert asked(at(2, [leader, a, unrouted(b)]), "b") is None


def test_a_shrink_that_is_still_emptying_is_taken_back():
    engine = elastic_engine(
        "L", SHAPE, ["a", "b"], asked=2, resize=Resize(target=2, phase="Emptying")
    )
    assert asked(at(3, engine)) == 3


def test_a_take_back_that_comes_too_late_is_withdrawn():
    calling = Resize(target=2, phase="Calling")
    assert asked(at(3, elastic_engine("L", SHAPE, ["a", "b"], asked=3, resize=calling))) == 2


def test_a_shrink_is_taken_back_before_it_becomes_a_growth():
    emptying = Resize(target=2, phase="Emptying")
    engine = elastic_engine("L", SHAPE, ["a", "b"], spare=["c"], asked=2, resize=emptying)
    assert asked(at(4, engine)) == 3


def test_past_the_maximum_a_second_engine_starts_before_the_first_shrinks():
    planned = at(5, elastic_engine("L", SHAPE, ["a", "b", "c"]))
    assert (len(planned.all(CreateLeader)), asked(planned), planned.victims) == (1, None, [])


def test_engines_learn_of_each_other_and_then_resize_one_at_a_time():
    pods = [*elastic_engine("L", SHAPE, ["a", "b"]), *elastic_engine("M", SHAPE, ["c", "d"])]
    planned = at(4, pods)
    for index, peer in ((0, 3), (3, 0)):
        intent = planned.progress(pods[index].name).intent
        assert intent.upstreams == [pods[peer].ip]
        state = pods[index].state.model_copy(update={"intent": intent})
        pods[index] = replace(changed(pods[index], intent=intent), state=state)
    planned = at(4, pods)
    assert [asked(planned, "L"), asked(planned, "M")] == [2, None]


def test_an_engine_that_is_about_to_leave_keeps_its_turn_while_it_is_in_the_service():
    def asked_beside(**resize):
        going = elastic_engine("M", SHAPE, ["c"], asked=3, **resize)
        going[0] = changed(going[0], leaving_since=ago(1))
        leader, *followers = elastic_engine("L", SHAPE, ["a", "b"])
        return asked(at(2, [leader, *followers, *going]))

    assert asked_beside() == 2
    assert asked_beside(resize=Resize(target=3, phase="Calling")) is None


def test_an_engine_on_its_way_into_the_service_stays_while_another_shrinks_too_far():
    call = Resize(target=2, phase="Calling")
    shrinking = elastic_engine("L", SHAPE, ["a", "b", "c"], asked=2, resize=call)
    other, follower = elastic_engine("M", SHAPE, ["d"])
    assert "d" not in at(3, [*shrinking, replace(other, ready=False), follower]).victims


def test_an_engine_that_has_no_room_to_start_is_not_blamed_for_old_crashes():
    leader = starting("L", SHAPE, problem=Problem("CrashLoop", "long ago"))
    stuck = pending("a", SHAPE, engine="L", problem=Problem("Unschedulable", "no room"))
    assert at(2, [leader, stuck]).condition("Stalled").reason == "Unschedulable"


@pytest.mark.parametrize("busier", ["L", "M"])
def test_of_two_engines_that_become_one_the_same_one_goes_on_growing(busier):
    def engine(name, *followers, **more):
        return elastic_engine(name, SHAPE, *followers, load=Load(in_flight=name == busier), **more)

    planned = at(3, [*engine("L", ["a"], spare=["b"]), *engine("M", ["c"])])
    assert [each.desired_ranks for each in planned.status.engines] == [3, 0]
    assert not planned.all(CreateFollower)


def test_a_new_engine_waits_for_the_resize_of_an_old_one():
    def asked_beside(**fields):
        old = elastic_engine("M", spec(elastic=ELASTIC, model="old"), ["c"], asked=3, **fields)
        leader, *followers = elastic_engine("L", SHAPE, ["a"], spare=["b"])
        intent = leader.progress.intent.model_copy(update={"upstreams": [old[0].ip]})
        return asked(at(3, [changed(leader, intent=intent), *followers, *old]))

    assert asked_beside() == 3
    assert asked_beside(spare=["d"]) is None
    assert asked_beside(resize=Resize(target=3, phase="Calling")) is None


def test_a_size_below_the_launch_size_is_never_asked_for():
    """As in vllm-project/vllm#52702, where it killed the engine."""
    planned = at(1, elastic_engine("L", SHAPE, ["a"]))
    assert (asked(planned), planned.victims, planned.status.desired_replicas) == (None, [], 2)


def test_a_restarted_engine_is_asked_for_nothing_until_it_serves():
    engine = elastic_engine("L", SHAPE, ["a", "b"], serving=False)
    engine[0] = replace(engine[0], gate=False)
    assert at(3, engine).progress("L").intent.ranks is None


def test_an_engine_that_serves_after_a_failed_resize_stays_until_it_is_in_the_way():
    resize = Resize(target=3, phase="Failed", message="408", still_serves=True)
    engine = elastic_engine("L", SHAPE, ["a"], asked=3, resize=resize)
    planned = at(3, engine)
    assert (planned.victims, len(planned.all(CreateLeader))) == ([], 1)
    no_room = pending("M", SHAPE, problem=Problem("Unschedulable", "Insufficient nvidia.com/gpu"))
    full = world(spec(elastic=ELASTIC, replicas=3), [*engine, no_room])
    assert (Planned(full).victims, after_the_scheduling_timeout(full).victims) == ([], ["L", "a"])


def test_a_failed_resize_does_not_shield_an_old_engine_from_a_rollout():
    resize = Resize(target=3, phase="Failed", message="408", still_serves=True)
    engine = elastic_engine("L", SHAPE, ["a"], asked=3, resize=resize)
    new = spec(elastic=ELASTIC, model="new", rollout={"maxSurge": 0, "maxUnavailable": 1})
    assert Planned(world(new, engine)).victims == ["L", "a"]


def test_ranks_that_an_old_engine_is_giving_up_do_not_count_for_a_rollout():
    def kept_for_capacity(asked):
        busy = elastic_engine("L", SHAPE, ["a", "b", "c"], asked=asked, load=Load(in_flight=1))
        pods = [*busy, *elastic_engine("M", SHAPE, ["d"])]
        planned = Planned(world(spec(elastic=ELASTIC, model="new", replicas=4), pods))
        return [each.name for each in planned.status.engines if each.phase == "Serving"]

    assert (kept_for_capacity(asked=4), kept_for_capacity(asked=2)) == (["L"], ["L", "M"])


def test_an_engine_that_finds_no_room_goes_once_another_can_take_its_ranks():
    no_room = pending("M", SHAPE, problem=Problem("Unschedulable", "Insufficient nvidia.com/gpu"))
    pods = [*elastic_engine("L", SHAPE, ["a"]), no_room]
    assert [each.desired_ranks for each in at(4, pods).status.engines] == [4, 0]
    assert all(each.desired_ranks for each in at(5, pods).status.engines)


def test_an_engine_that_has_just_loaded_does_not_oust_one_that_serves():
    loaded = starting("M", SHAPE, containers_ready=True, state=None)
    no_room = pending("m", SHAPE, engine="M", problem=Problem("Unschedulable", "Insufficient"))
    assert "L" not in at(2, [*elastic_engine("L", SHAPE, ["a"]), loaded, no_room]).victims


def test_a_new_engine_whose_resize_failed_is_replaced_in_a_rollout_without_a_surge():
    resize = Resize(target=4, phase="Failed", message="408", still_serves=True)
    old = elastic_engine("M", spec(elastic=ELASTIC, model="old"), ["b"])
    pods = [*old, *elastic_engine("L", SHAPE, ["a"], asked=4, resize=resize)]
    wanted = spec(elastic=ELASTIC, replicas=4, rollout={"maxSurge": 0})
    assert len(Planned(world(wanted, pods)).all(CreateLeader)) == 1


@pytest.mark.parametrize(
    ("reason", "placed", "rollout", "share"),
    [
        ("Unschedulable", True, {}, ["c"]),
        ("CrashLoop", True, {}, []),
        ("Unschedulable", False, {}, []),
        ("Unschedulable", True, {"maxUnavailable": 0}, []),
    ],
)
def test_an_engine_shrinks_first_only_if_that_lets_another_start(reason, placed, rollout, share):
    problem = Problem(reason, "Insufficient")
    other = [
        starting("M", SHAPE) if placed else pending("M", SHAPE, problem=problem),
        pending("m", SHAPE, engine="M", problem=problem),
    ]
    pods = [*elastic_engine("L", SHAPE, ["a", "b", "c"]), *other]
    seen = world(spec(elastic=ELASTIC, replicas=5, rollout=rollout), pods)
    assert Planned(seen).victims == []
    assert after_the_scheduling_timeout(seen).victims == share


def test_an_engine_that_is_half_placed_does_not_block_a_rollout_on_a_full_cluster():
    shape = {"minRanksPerEngine": 3, "maxRanksPerEngine": 4}
    new, no_room = spec(elastic=shape, replicas=8), Problem("Unschedulable", "Insufficient")
    pods = [
        *elastic_engine("O", spec(elastic=shape, model="old"), ["o", "p", "q"]),
        *elastic_engine("L", new, ["a", "b"]),
        pending("c", new, engine="L", problem=no_room),
        starting("M", new),
        *(pending(name, new, engine="M", problem=no_room) for name in "def"),
    ]
    engines = after_the_scheduling_timeout(world(new, pods)).status.engines
    assert [each.name for each in engines if each.phase == "Draining"] == ["O"]


def test_a_size_that_is_being_taken_back_is_not_sent_first():
    engine = elastic_engine("L", SHAPE, ["a"], spare=["b"], asked=3, intent=Intent(hold=True))
    assert at(3, engine).names(SendIntent) == ["L"]
    assert (asked(at(2, engine)), at(2, engine).names(SendIntent)) == (2, [])


def test_a_refused_growth_is_not_withdrawn_and_asked_for_again():
    resize = Resize(target=3, phase="Refused", message="no")
    leader, a, b = elastic_engine("L", SHAPE, ["a"], spare=["b"], asked=3, resize=resize)
    unread = replace(b, node=replace(b.node, reading=None))
    assert asked(at(3, [leader, a, unread])) is None


def test_on_a_full_cluster_one_large_old_engine_makes_room_for_small_new_ones():
    no_room = Problem("Unschedulable", "Insufficient")
    old = [*elastic_engine("L", SHAPE, ["a"]), *elastic_engine("M", SHAPE, ["b"])]
    new = [pending(name, problem=no_room) for name in "pqr"]
    engines = after_the_scheduling_timeout(world(spec(replicas=4), [*old, *new])).status.engines
    assert [each.phase for each in engines].count("Draining") == 1


def test_on_a_full_cluster_a_leaving_engine_that_falls_silent_takes_no_other_with_it():
    silent = [replace(unrouted(each), state=None) for each in elastic_engine("L", SHAPE, "abc")]
    new = spec(elastic=ELASTIC, model="new", replicas=8)
    no_room = pending("N", new, problem=Problem("Unschedulable", "Insufficient"))
    others = [*elastic_engine("M", SHAPE, ["d"]), *elastic_engine("O", SHAPE, ["e"])]
    engines = after_the_scheduling_timeout(world(new, [*silent, *others, no_room])).status.engines
    assert [each.name for each in engines if each.phase == "Draining"] == ["L"]


def test_an_engine_stays_while_the_one_that_is_kept_shrinks_past_its_share():
    calling = Resize(target=2, phase="Calling")
    kept = elastic_engine("L", SHAPE, ["a", "b", "c"], asked=2, resize=calling, load=Load(queued=1))
    engines = at(3, [*kept, *elastic_engine("M", SHAPE, ["d"])]).status.engines
    assert [each.phase for each in engines] == ["Resizing", "Serving"]


def test_an_engine_does_not_shrink_for_one_that_may_not_start_yet():
    old = pod("old", spec(model="old"), deadline=ago(-60))
    wanted = spec(elastic=ELASTIC, replicas=5, rollout={"maxSurge": 0})
    planned = Planned(world(wanted, [*elastic_engine("L", SHAPE, ["a", "b", "c"]), old]))
    assert (planned.all(CreateLeader), asked(planned), planned.victims) == ([], None, ["old"])


def test_an_engine_keeps_its_turn_until_its_sidecar_is_heard_again():
    silent, a, b = elastic_engine("L", SHAPE, ["a", "b"], asked=2)
    other, *followers = elastic_engine("M", SHAPE, ["c", "d"])
    intent = other.progress.intent.model_copy(update={"upstreams": [silent.ip]})
    pods = [replace(silent, state=None), a, unrouted(b), changed(other, intent=intent), *followers]
    assert asked(at(4, pods), "M") is None


def test_losing_a_rank_replaces_the_whole_engine():
    leader, a = elastic_engine("L", SHAPE, ["a"])
    planned = at(2, [leader, replace(a, deadline=ago(-60))])
    assert (planned.victims, len(planned.all(CreateLeader))) == (["L", "a"], 1)


def test_a_failed_resize_replaces_the_engine_but_a_refused_one_is_reported():
    def after(phase):
        resize = Resize(target=2, phase=phase, message="minimum is 3")
        return at(2, elastic_engine("L", SHAPE, ["a", "b"], asked=2, resize=resize))

    assert after("Failed").victims == ["L", "a", "b"]
    assert after("Refused").victims == []
    assert after("Refused").condition("Stalled").message == "L: minimum is 3"


def test_followers_without_a_leader_are_removed():
    assert at(0, [pod("a", SHAPE, engine="gone")]).victims == ["a"]


def test_an_engine_whose_leader_has_a_new_address_is_replaced():
    pods = [starting("L", SHAPE), starting("a", SHAPE, engine="L", leader_ip="10.9.9.9")]
    assert at(2, pods).victims == ["L", "a"]


def test_ranks_that_cannot_be_read_are_reported():
    engine = elastic_engine("L", SHAPE, ["a", "b"], placement=None, placement_problem="Ray is down")
    assert at(2, engine).condition("Stalled").message == "L: Ray is down"


def test_growth_waits_for_a_surplus_follower_that_may_yet_join():
    pods = elastic_engine("L", SHAPE, ["a"], spare=["b"])
    assert at(3, pods).progress("L").intent.ranks == 3
    late = at(3, [*pods, starting("c", SHAPE, engine="L")])
    assert (late.victims, late.progress("L")) == (["c"], None)
