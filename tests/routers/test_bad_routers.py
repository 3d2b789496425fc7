"""Routers that answer badly, or too late."""

import asyncio
import gzip
from types import SimpleNamespace

import pytest
from aiohttp import web

from llmscaler.common.http_client import MAX_RESPONSE_BYTES
from llmscaler.routers import endpoint
from tests.routers.rig import addresses, serve

A = SimpleNamespace(address="127.0.0.1:1")
EMPTY = {"current_prefill_instances": [], "current_decode_instances": [], "workers": []}
UNLIKE = "unlike a router of this type"


@pytest.fixture
def plan_against(stack, cluster, start_planner):
    async def start(handle, kind="ascend"):
        cluster.ips.append((await serve(stack, handle)).partition(":")[0])
        return start_planner(kind)

    return start


@pytest.mark.parametrize("kind", ["ascend", "sglang"])
@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        ({"text": "<html>secret"}, UNLIKE),
        ({"text": '{"error": "secret"}'}, UNLIKE),
        ({"text": "[" * 100_000}, UNLIKE),
        ({"text": '{"workers": [{"id": "../x", "url": "", "worker_type": ""}]}'}, UNLIKE),
        ({"body": gzip.compress(b"{}"), "headers": {"Content-Encoding": "gzip"}}, UNLIKE),
        ({"body": bytes(MAX_RESPONSE_BYTES + 1)}, "at too great a length"),
        ({"status": 401}, "demands a key"),
        ({"status": 500, "text": "secret"}, "with 500"),
        ({"status": 307, "headers": {"Location": "/moved"}}, "with 307"),
    ],
    ids=["html", "refusal", "deep", "id", "gzip", "long", "key", "error", "redirect"],
)
async def test_a_bad_reply_is_a_problem_and_leaves_it_unknown(plan_against, kind, reply, problem):
    async def handle(request):
        return web.json_response(EMPTY) if request.path == "/moved" else web.Response(**reply)

    planner = await plan_against(handle, kind)
    planner.want(A)
    view = await planner.sees(lambda view: view.problem)
    assert problem in view.problem
    assert "secret" not in view.problem
    assert not view.known


async def test_an_error_that_no_one_foresaw_is_that_routers_problem(plan_against, monkeypatch):
    async def handle(request):
        return web.json_response(EMPTY)

    monkeypatch.setattr(endpoint.Endpoint, "_fetch", lambda *_: 1 / 0)
    planner = await plan_against(handle)
    planner.want(A)
    view = await planner.sees(lambda view: view.problem)
    assert (view.known, "ZeroDivisionError" in view.problem) == (False, True)


async def test_a_reply_that_trickles_has_a_deadline(plan_against, monkeypatch):
    monkeypatch.setattr(endpoint, "DEADLINE_SECONDS", 0.2)

    async def handle(request):
        await (response := web.StreamResponse()).prepare(request)
        while True:
            await response.write(b" ")
            await asyncio.sleep(0.01)

    planner = await plan_against(handle)
    planner.want(A)
    assert "TimeoutError" in (await planner.sees(lambda view: view.problem)).problem


async def test_a_member_is_in_use_from_before_its_add_arrives_even_if_that_fails(plan_against):
    in_use = []

    async def handle(request):
        if not (await request.json())["instances"]:
            return web.json_response(EMPTY)
        in_use.append(planner.look().in_use)
        planner.want(unwanted=[A])
        return web.Response(status=500)

    planner = await plan_against(handle)
    planner.want(A)
    view = await planner.sees(lambda view: in_use and view.known)
    assert in_use == [view.in_use] == [addresses(A)]


async def test_a_removal_with_no_answer_leaves_a_member_both_isolated_and_in_use(plan_against):
    async def handle(request):
        if request.path.endswith("remove"):
            return web.Response(status=500)
        return web.json_response(EMPTY | {"current_decode_instances": [A.address]})

    planner = await plan_against(handle)
    planner.want(unwanted=[A])
    view = await planner.sees(lambda view: view.problem)
    assert view.isolated == view.in_use == addresses(A)


async def test_a_refused_add_does_not_hold_up_a_removal(plan_against):
    kept, refused = SimpleNamespace(address="127.0.0.1:2"), SimpleNamespace(address="127.0.0.1:3")
    listed = {A.address, kept.address}

    async def handle(request):
        named = (await request.json())["instances"]
        if refused.address in named:
            return web.Response(status=500)
        listed.difference_update(named)
        return web.json_response(EMPTY | {"current_decode_instances": list(listed)})

    planner = await plan_against(handle)
    planner.want(kept, refused, unwanted=[A])
    view = await planner.sees(lambda view: view.problem)
    assert (view.listed, view.missing) == (addresses(kept), addresses(refused))
