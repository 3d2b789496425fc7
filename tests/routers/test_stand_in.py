"""The ascend proxy's ways, which its stand-in must share."""

import asyncio

from tests.routers.rig import TICK_SECONDS, addresses


async def test_a_request_is_prefilled_with_one_token_and_then_decoded(proxy):
    assert await proxy.complete() == proxy.decode.address
    [prefilled], [decoded] = proxy.prefill.bodies, proxy.decode.bodies
    assert (prefilled["max_tokens"], prefilled["stream"], decoded["max_tokens"]) == (1, False, 9)
    assert prefilled["kv_transfer_params"]["do_remote_decode"]
    assert "error" in await proxy.change("add", role="regular")


async def test_under_load_a_removal_only_isolates_and_cannot_be_taken_back(proxy, members):
    old, (new, last, _) = proxy.decode, members
    reply = await proxy.change("add", new)
    assert "waiting to be added" in reply["message"]
    assert new.address not in reply["current_decode_instances"]
    await proxy.lists(old, new)
    finish = await proxy.keep_busy()
    assert "isolated and waiting to be removed" in (await proxy.change("remove", old))["message"]
    await proxy.change("add", old, last)
    await proxy.lists(old, new, last)
    assert await proxy.complete() == new.address
    await proxy.change("remove", new, last)
    assert await proxy.complete() in addresses(old, new, last)
    await finish(*members)
    await proxy.lists()


async def test_adding_an_address_that_was_removed_while_unlisted_ends_all_changes(proxy, members):
    poisoned, later, _ = members
    finish = await proxy.keep_busy()
    await proxy.change("remove", poisoned)
    await proxy.change("add", poisoned, later)
    await proxy.change("remove", proxy.decode)
    # What does not happen cannot be waited for.
    await asyncio.sleep(20 * TICK_SECONDS)
    await finish()
    await asyncio.sleep(10 * TICK_SECONDS)
    assert await proxy.listed() == addresses(proxy.decode)
