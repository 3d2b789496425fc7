"""Prefill and decode deployments behind the ascend proxy's stand-in."""

import asyncio
import os
import signal
import time

from e2e.harness.load import complete_once, load
from e2e.harness.objects import simulating
from e2e.harness.router import RouterPod, addresses, all_busy
from e2e.scenarios.steps import faults, open_requests, progress_of, serving

# What the proxy starts with when it is given no members.
PLACEHOLDERS = {"prefill": "localhost:8001", "decode": "localhost:8002"}


async def start_proxy(space, *flags):
    command = ["ascend-proxy", "--waiting-retry-interval=2", *flags]
    return await RouterPod.start(space, "ascend", os.environ["SIM_IMAGE"], command)


async def behind_proxy(space, prefill, decode, **decode_spec):
    """The proxy has no other members, so every request depends on what the operator did."""
    proxy = await start_proxy(space)
    for role, placeholder in PLACEHOLDERS.items():
        await proxy.lists(role, {placeholder})
        await proxy.call("POST", "/instances/remove", {"type": role, "instances": placeholder})
    slow = {"engine": simulating(prefill_seconds=0.5), "drain": {"minSeconds": 4}}
    await asyncio.gather(
        serving(space, prefill, "prefill", routers=proxy.entry("prefill"), **slow),
        serving(space, decode, "decode", routers=proxy.entry("decode"), **decode_spec),
    )
    for role in PLACEHOLDERS:
        await proxy.lists(role, addresses(space, role))
    return proxy


def status(space, name="decode"):
    [router] = space.deployments[name]["status"]["routers"]
    return router


async def test_a_decode_and_a_prefill_pod_leave_under_steady_load(space, figure):
    proxy = await behind_proxy(space, prefill=2, decode=2)
    async with load(proxy.url) as tally:
        for role in ("decode", "prefill"):
            await all_busy(space, role)
            before, began = addresses(space, role), time.monotonic()
            await space.scale(role, 1)
            await space.settled(role, 1)
            figure(f"s for a {role} pod to leave", time.monotonic() - began)
            # The proxy has not finished the removal, and will not while the load lasts.
            assert await proxy.members(role) == before
            assert set(status(space, role)["isolated"]) == before - addresses(space, role)
        [deleted] = space.pods("decode")
        await space.kubectl("delete", "pod", deleted)
        await space.settled("decode", 1)
        await all_busy(space, "decode")
    assert (tally.faults, space.events("RequestsCut")) == ([], [])
    figure("requests, none lost", tally.sent)
    await proxy.lists("decode", addresses(space, "decode"))
    await space.until(lambda: set(status(space)["members"]) == addresses(space, "decode"))


async def test_a_restarted_proxy_is_filled_again_and_keeps_its_own_members(space):
    """As in the example, it starts with the two Services."""
    urls = await asyncio.gather(serving(space, 1, "prefill"), serving(space, 2, "decode"))
    prefill, decode = (url.removeprefix("http://").removesuffix(":8000") for url in urls)
    ports = ("--prefiller-ports=8000", "--decoder-ports=8000")
    proxy = await start_proxy(
        space, f"--prefiller-hosts={prefill}", f"--decoder-hosts={decode}", *ports
    )
    foreign, pods = {f"{decode}:8000"}, set(space.pods("decode"))
    await space.change("decode", routers=proxy.entry("decode"))
    await proxy.lists("decode", foreign | addresses(space, "decode"))

    await proxy.crash()
    await proxy.lists("decode", foreign | addresses(space, "decode"))
    assert set(space.pods("decode")) == pods

    async with load(proxy.url) as tally:
        await all_busy(space, "decode")
        await space.scale("decode", 1)
        await space.settled("decode", 1)
    assert tally.faults == []
    await proxy.lists("decode", foreign | addresses(space, "decode"))

    await space.change("decode", routers=None)
    await proxy.lists("decode", foreign)
    await space.until(lambda: not space.deployments["decode"]["status"].get("routers"))


async def test_a_router_that_is_down_delays_a_drain_only_to_its_deadline(space, figure):
    deadline = 15
    proxy = await behind_proxy(space, prefill=1, decode=2, drain={"timeoutSeconds": deadline})
    await proxy.send(signal.SIGSTOP)
    await space.until(lambda: "did not answer" in status(space).get("problem", ""))
    began = time.monotonic()
    await space.scale("decode", 1)
    await space.until(lambda: space.events("Drained") or space.departures.gone(), "the drain")
    figure(f"s to drain, with a deadline of {deadline}", waited := time.monotonic() - began)
    assert 0.75 * deadline <= waited < 3 * deadline
    await space.until(lambda: len(space.pods("decode")) == 1)

    await proxy.send(signal.SIGCONT)
    await proxy.lists("decode", addresses(space, "decode"))
    await space.settled("decode", 1)


async def test_demand_that_returns_after_isolation_gets_a_new_pod(space):
    proxy = await behind_proxy(space, prefill=1, decode=2)
    old = set(space.pods("decode"))
    async with load(proxy.url) as tally:
        # These keep the victim draining until the demand is back.
        long = [task for pod in old for task in await open_requests(space, pod, tokens=300)]
        await space.scale("decode", 1)
        await space.until(lambda: status(space)["isolated"], "the isolation")
        [victim] = [
            n for n, pod in space.pods("decode").items() if "leavingSince" in progress_of(pod)
        ]
        await space.change("decode", replicas=2)
        assert not any(task.done() for task in long)
        await space.settled("decode", 2)
        await all_busy(space, "decode")
    assert set(space.pods("decode")) & old == old - {victim}
    assert (tally.faults, await faults(long), space.events("DrainTakenBack")) == ([], [], [])


async def test_deleting_the_deployment_removes_its_members(space):
    proxy = await behind_proxy(space, prefill=1, decode=2)
    requests = [asyncio.create_task(complete_once(proxy.url, tokens=120)) for _ in range(2)]
    await all_busy(space, "decode")
    await space.kubectl("delete", "llm", "decode")
    await space.until(lambda: not space.pods("decode"))
    assert await faults(requests) == []
    await proxy.lists("decode", set())
    assert await proxy.members("prefill") == addresses(space, "prefill")
