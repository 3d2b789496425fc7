"""The operator's side, against the ascend proxy's stand-in."""

import pytest

from llmscaler.routers.ascend import Ascend
from llmscaler.state.world import DesiredMembers
from tests.routers.rig import addresses


@pytest.fixture
async def planner(start_planner):
    return start_planner()


async def test_members_come_and_go_and_a_foreign_one_stays(proxy, planner, members):
    a, b, _ = members
    planner.want(a, b)
    assert (await planner.settled(a, b)).listed == addresses(a, b)
    planner.want(a, unwanted=[b])
    assert (await planner.settled(a)).listed == addresses(a)
    assert await proxy.listed() == addresses(proxy.decode, a)
    assert not any(view.isolated or view.problem for view in planner.views)


async def test_an_address_that_has_passed_to_another_deployment_stays(proxy, planner, members):
    reused, gone, _ = members
    planner.want(reused, gone)
    await planner.settled(reused, gone)
    neighbour = ("team", "other")
    planner.routers.follow(neighbour, {planner.router})
    planner.routers.set_members(neighbour, planner.router, DesiredMembers(addresses(reused)))
    finish = await proxy.keep_busy()
    planner.want(unwanted=[reused, gone])
    assert (await planner.settled()).isolated == addresses(gone)
    await proxy.change("remove", proxy.decode)
    assert await proxy.complete() == reused.address
    await finish(reused, gone)


async def test_under_load_a_member_is_isolated_until_the_proxy_idles(proxy, planner, members):
    a, b, _ = members
    planner.want(a, b)
    await planner.settled(a, b)
    finish = await proxy.keep_busy()
    planner.want(b, unwanted=[a])
    view = await planner.settled(b)
    assert (view.listed, view.isolated) == (addresses(a, b), addresses(a))
    planner.want(a, b)
    assert planner.look().missing == planner.look().isolated == addresses(a)
    await finish(b)
    assert not (await planner.settled(a, b)).isolated


async def test_a_restarted_operator_remembers_who_is_isolated(proxy, start_planner, members):
    a, b, c = members
    await proxy.change("add", a, b, c)
    await proxy.lists(proxy.decode, a, b, c)
    finish = await proxy.keep_busy()
    await proxy.change("remove", a, proxy.decode)
    planner = start_planner()
    # The removal of b was recorded, but never reached this router.
    planner.want(a, c, unwanted=[b], isolated=[a, b])
    view = await planner.sees(lambda view: view.known and b.address not in view.in_use)
    assert view.missing == addresses(a)
    assert all(view.isolated == addresses(a, b) for view in planner.views[1:])
    assert await proxy.complete() == c.address
    await finish(c)


async def test_an_unlisted_address_is_never_removed_so_it_can_come_back(proxy, planner, members):
    a, b, _ = members
    finish = await proxy.keep_busy()
    planner.want()
    await planner.settled()
    planner.want(b, unwanted=[a])
    await planner.settled(b)
    planner.want(a, b)
    await planner.settled(a, b)
    await finish(a, b)


async def test_an_add_that_an_earlier_operator_sent_is_waited_for(proxy, start_planner, members):
    late, *_ = members
    late.well = False
    first = start_planner()
    first.want(late)
    await first.sees(lambda view: view.known and view.in_use)
    first.stop()
    second = start_planner()
    second.want(unwanted=[late])
    assert (await second.sees(lambda view: view.known)).in_use == addresses(late)
    late.well = True
    await second.settled()


async def test_the_last_member_stays_until_its_successor_is_in(
    proxy, planner, members, monkeypatch
):
    monkeypatch.setattr(Ascend, "add_seconds", 0.5)
    old, new, _ = members
    planner.want(old)
    await planner.settled(old)
    new.well = False
    planner.want(new, unwanted=[old])
    view = await planner.sees(lambda view: view.problem)
    assert f"accepted {new.address} but has not listed it" in view.problem
    assert (view.in_use, view.missing) == (addresses(old, new), addresses(new))
    new.well = True
    assert not (await planner.settled(new)).problem


async def test_each_router_pod_is_filled_and_one_that_is_down_makes_it_unknown(
    start_proxy, planner, members, cluster
):
    a, b, _ = members
    first, second = await start_proxy(), await start_proxy()
    planner.want(a, b)
    await planner.settled(a, b)
    await second.stop()
    planner.want(a, unwanted=[b])
    await first.lists(first.decode, a)
    view = await planner.sees(lambda view: not view.known)
    assert view.problem.startswith(f"pod {second.ip} did not answer")
    assert view.in_use == addresses(a, b)
    await second.start()
    await planner.settled(a)
    assert await second.listed() == addresses(second.decode, a)

    cluster.down = True
    assert (await planner.sees(lambda view: not view.known)).in_use == addresses(a)
    cluster.down, cluster.ips = False, []
    assert (await planner.settled()).problem == "the Service router selects no running pod"
