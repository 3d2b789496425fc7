"""The real SGLang router, in front of simulated engines."""

import asyncio

import pytest

from e2e.harness.load import complete_once, load
from e2e.harness.router import RouterPod, addresses, all_busy
from e2e.real.build_sglang_router import build_sglang_router
from e2e.scenarios.steps import serving

pytestmark = pytest.mark.needs.with_args(build_sglang_router)


async def start_router(space, image, *flags):
    # Its retries would hide a request that was sent to a pod that had gone.
    command = ["sglang-router", "launch", "--policy=round_robin", "--disable-retries", *flags]
    return await RouterPod.start(space, "sglang", image, command)


async def test_pods_come_and_go_under_load_and_a_restarted_router_is_filled_again(space, image):
    router = await start_router(space, image)
    await serving(space, 2, routers=router.entry("regular"))
    await router.lists("regular", addresses(space, "llm"))
    async with load(router.url) as tally:
        for size in (1, 2):
            await all_busy(space, "llm")
            await space.scale("llm", size)
            await space.settled("llm", size)
            assert await router.members("regular") == addresses(space, "llm")
        await all_busy(space, "llm")
        await space.kubectl("delete", "pod", min(space.pods("llm")))
        await space.settled("llm", 2)
    print(f"{len(tally.faults)} of {tally.sent} requests lost")
    assert tally.faults == []

    await router.crash()
    await router.lists("regular", addresses(space, "llm"))

    foreign = await serving(space, 1, "other")
    await router.call("POST", "/workers", {"url": foreign})
    await router.lists("regular", addresses(space, "llm") | {foreign.removeprefix("http://")})
    await space.kubectl("delete", "llm", "llm")
    await space.until(lambda: not space.pods("llm"))
    await router.lists("regular", {foreign.removeprefix("http://")})


async def test_prefill_and_decode_pods_leave_under_load(space, image):
    router, roles = await start_router(space, image, "--pd-disaggregation"), ("prefill", "decode")
    await asyncio.gather(*(serving(space, 2, role, routers=router.entry(role)) for role in roles))
    for role in roles:
        await router.lists(role, addresses(space, role))
    assert (await complete_once(router.url, tokens=5)).fault is None
    async with load(router.url) as tally:
        for role in roles:
            await all_busy(space, role)
            await space.scale(role, 1)
            await space.settled(role, 1)
            assert await router.members(role) == addresses(space, role)
    print(f"{len(tally.faults)} of {tally.sent} requests lost")
    assert tally.faults == []


async def test_a_router_that_demands_a_key_is_reported(space, image):
    router = await start_router(space, image, "--api-key=key")
    await space.deploy("llm", routers=router.entry("regular"))

    def problem():
        routers = space.deployments.get("llm", {}).get("status", {}).get("routers") or [{}]
        return routers[0].get("problem", "")

    await space.until(lambda: "demands a key" in problem(), "the problem to be reported")
