"""The planner's side of outside routers."""

from dataclasses import replace

import pytest

from llmscaler.api.router import Router
from llmscaler.api.status import RouterStatus, Status
from llmscaler.plan.actions import CreateLeader, RemoveFinalizer, SetMembers
from llmscaler.state.world import DesiredMembers, RouterView
from tests.builders import Planned, ago, changed, pod, spec, world

ROUTER = Router(type="ascend", service="proxy", role="decode")
A, B = "10.3.0.1:8000", "10.3.0.2:8000"


def member(name="a", **fields):
    return changed(pod(name, ip=f"10.3.0.{ord(name) - 96}", **fields), routers=[ROUTER])


def unrouted(seconds=5):
    return changed(member(gate=False, ready=False), leaving_since=ago(seconds))


def view(wanted=(), unwanted=(), **sets):
    desired = DesiredMembers(frozenset(wanted), frozenset(unwanted))
    return RouterView(desired, known=True, **{name: frozenset(each) for name, each in sets.items()})


def plan(replicas, pods, seen, routers=(ROUTER,), **fields):
    wanted = spec(replicas=replicas, routers=list(routers))
    return Planned(world(wanted, pods, routers={ROUTER: seen}, **fields))


def drains(planned):
    progress = planned.progress("a")
    return bool(progress and progress.intent.draining)


def test_a_router_is_noted_on_the_pod_before_the_pod_is_added():
    planned = plan(1, [changed(member(), routers=None)], view())
    assert (planned.progress("a").routers, planned.all(SetMembers)) == ([ROUTER], [])
    assert plan(1, [member()], view()).all(SetMembers)[0].desired.wanted == {A}


def test_a_pod_counts_as_serving_once_the_router_uses_it():
    assert plan(1, [member()], view([A], missing=[A])).status.ready_replicas == 0
    assert plan(1, [member()], view([A], listed=[A])).condition("Ready").status == "True"


def test_the_drain_begins_once_the_router_has_let_go_though_it_still_lists_the_pod():
    assert not drains(plan(0, [unrouted()], view([A], listed=[A])))
    held = plan(0, [unrouted()], view(unwanted=[A], listed=[A], in_use=[A]))
    assert not drains(held)
    assert held.status.leaving[0].blocked_by == "waiting for router proxy to let it go"
    assert drains(plan(0, [unrouted()], view(unwanted=[A], listed=[A], isolated=[A])))


def test_a_router_that_is_down_delays_a_drain_only_to_its_deadline():
    down = replace(view(unwanted=[A]), known=False, problem="no answer")
    assert not drains(plan(0, [unrouted(224)], down))
    assert drains(plan(0, [unrouted(225)], down))
    assert plan(1, [member()], down).condition("Stalled").reason == "RouterUnavailable"


def test_an_isolated_pod_is_not_taken_back():
    planned = plan(1, [unrouted()], view(unwanted=[A], listed=[A], isolated=[A]))
    assert len(planned.all(CreateLeader)) == 1


def test_the_address_of_a_vanished_pod_is_ours_until_the_router_has_dropped_it():
    status = Status(routers=[RouterStatus(router=ROUTER, members=[A, B])])
    planned = plan(1, [member()], RouterView(), status=status)
    assert planned.all(SetMembers)[0].desired == DesiredMembers(frozenset([A]), frozenset([B]))
    assert planned.status.routers[0].members == [A, B]
    dropped = plan(1, [member()], view([A], [B], listed=[A]), status=status)
    assert dropped.status.routers[0].members == [A]


@pytest.mark.parametrize("owned", [True, False])
def test_an_ended_pod_that_no_status_has_is_taken_off_the_router_before_it_goes(owned):
    ended = member(owned=owned, ended=True, engine_started=False, deadline=ago(1), state=None)
    orphan = changed(ended, leaving_since=ago(1), stopped_at=ago(1))
    unread, listed = plan(0, [orphan], RouterView()), {"listed": [A], "in_use": [A]}
    assert (unread.all(SetMembers)[0].desired.unwanted, unread.all(RemoveFinalizer)) == ({A}, [])
    assert not plan(0, [orphan], view(unwanted=[A], **listed)).all(RemoveFinalizer)
    assert plan(0, [orphan], view(unwanted=[A])).all(RemoveFinalizer)
    heir = replace(member("b"), ip=orphan.ip)
    assert plan(1, [orphan, heir], view([A], **listed)).all(RemoveFinalizer)


def test_a_router_that_leaves_the_spec_is_emptied_and_then_forgotten():
    planned = plan(1, [member()], view([A], listed=[A], in_use=[A]), routers=())
    assert (planned.all(SetMembers)[0].desired.unwanted, planned.progress("a")) == ({A}, None)
    emptied = plan(1, [member()], view(unwanted=[A]), routers=())
    assert (emptied.progress("a").routers, emptied.status.routers) == (None, None)


def test_a_member_whose_note_is_lost_is_not_removed():
    status = Status(routers=[RouterStatus(router=ROUTER, members=[A], isolated=[])])
    planned = plan(1, [changed(member(), routers=None)], view([A], listed=[A]), status=status)
    assert (planned.progress("a").routers, planned.all(SetMembers)) == ([ROUTER], [])


def test_a_follower_that_takes_over_a_members_address_is_not_added():
    status = Status(routers=[RouterStatus(router=ROUTER, members=[A], isolated=[])])
    planned = plan(1, [pod("follower", engine="b", ip="10.3.0.1")], view(), status=status)
    assert planned.all(SetMembers)[0].desired.wanted == set()
