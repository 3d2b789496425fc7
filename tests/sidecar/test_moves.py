"""Whole balancers move open replies between whole sidecars."""

import asyncio
import itertools
import json
import re
import time
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest
from aiohttp import web

from llmscaler.sidecar.balancer import exchange, members, moves
from llmscaler.sidecar.health import watchdog
from llmscaler.sidecar.http.downstream import Downstream
from tests.sidecar.rig import eventually
from tests.sidecar.test_balancer import CHAT, DEAD, metric, tell
from tests.talker import CALL, Talker, as_a_client_sees

SCRIPT = [b" w%d" % number for number in range(12)]
BODY = {"messages": [], "stream": True, "stream_options": {"include_usage": True}}
KEY = {"Authorization": "Bearer key"}
ELASTIC = {"gpus_per_elastic_rank": 1, "elastic": {}}
# Of a response's events, after which it waits until it is let go on.
OPENING = 4


class Model:
    def __init__(self, sidecar, talker):
        self.sidecar, self.talker, self.seen, self.open = sidecar, talker, [], 0
        self.goes_on, self.fault, self.fails_after = asyncio.Event(), None, OPENING
        routes = {CHAT: self.chat, "/detokenize": self.detokenize, "/v1/completions": self.probe}
        sidecar.engine.routes |= routes

    def finish(self, fault=None):
        self.fault = fault
        self.goes_on.set()

    async def probe(self, request):
        await self.sidecar.engine.thawed.wait()
        prompt = [self.talker.words.index(b"secret")] * 4
        return web.json_response(
            {"choices": [{"finish_reason": "length", "prompt_token_ids": prompt}]}
        )

    async def detokenize(self, request):
        return web.json_response({"prompt": self.talker.decode((await request.json())["tokens"])})

    async def chat(self, request):
        body = await request.json()
        is_trial = body.get("max_tokens") == 4
        self.seen += [] if is_trial else [body]
        self.open += 1
        try:
            if not body.get("stream"):
                await self.goes_on.wait()
                return web.json_response({"choices": [{"finish_reason": self.fault or "stop"}]})
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            for number, event in enumerate(self.talker.stream(body)):
                if number == OPENING and not is_trial:
                    await self.goes_on.wait()
                if number == self.fails_after and self.fault:
                    await self.fail(request, response, event)
                    break
                await response.write(event)
            return response
        finally:
            self.open -= 1

    async def fail(self, request, response, event):
        if self.fault == "crash":
            await response.write(event[:30])
            request.transport.close()
        else:
            aborted = event.replace(b'"finish_reason":null', b'"finish_reason":"abort"')
            await response.write((DEAD if self.fault == "error" else aborted) + b"data: [DONE]\n\n")


@pytest.fixture
async def engine(start_sidecar):
    numbers = itertools.count()

    async def start(script=SCRIPT, ignores_prompt_ids=False, **config):
        talker = Talker(script, ignores_prompt_ids=ignores_prompt_ids)
        return Model(await start_sidecar(uid=f"engine-{next(numbers)}", **config), talker)

    return start


@pytest.fixture
async def balancer(start_sidecar):
    async def start(*engines):
        started = await start_sidecar(works=False, role="Balancer")
        await route(started, *engines)
        return started

    return start


async def route(front, *engines, **fields):
    await tell(front, *engines, **{"move_after_seconds": 0} | fields)


class Asked:
    def __init__(self, session, front, body):
        self.body, self.got, self.is_broken = body, b"", False
        self.task = asyncio.create_task(self.read(session, front))

    async def read(self, session, front):
        async with session.post(front.url + CHAT, json=self.body, headers=KEY) as reply:
            try:
                async for piece in reply.content.iter_any():
                    self.got += piece
            except aiohttp.ClientPayloadError:
                self.is_broken = True

    async def is_whole(self, script=SCRIPT):
        await asyncio.wait_for(self.task, 10)
        expected = b"".join(Talker(script).stream(self.body))
        return not self.is_broken and as_a_client_sees(self.got) == as_a_client_sees(expected)

    async def error(self):
        await asyncio.wait_for(self.task, 10)
        last = [each for each in self.got.split(b"\n\n") if each.startswith(b"data: {")][-1]
        return json.loads(last[6:])["error"]["message"]


@pytest.fixture
async def ask():
    asked = []
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def start(front, **fields):
            asked.append(each := Asked(session, front, BODY | fields))
            if each.body["stream"]:
                await eventually(lambda: each.got.count(b"\n\n") >= OPENING - 1)
            return each

        yield start
        for each in asked:
            each.task.cancel()
        await asyncio.gather(*(each.task for each in asked), return_exceptions=True)


async def moved(front, cause, outcome):
    labels = f'cause="{cause}",llmdeployment="qwen",outcome="{outcome}"'
    return await metric(front, "llmscaler_balancer_moves_total", labels)


@pytest.mark.parametrize("choices", [1, 2])
@pytest.mark.parametrize("fault", ["crash", "error", "abort", "sidecar"])
async def test_a_reply_whose_engine_dies_waits_for_another(engine, balancer, ask, fault, choices):
    first, second = await engine(), await engine()
    reply = await ask(front := await balancer(first), n=choices)
    await route(front)
    await first.sidecar.kill() if fault == "sidecar" else first.finish(fault)
    await front.reaches(lambda state: state.load.queued == 1)
    second.finish()
    await route(front, second)
    assert await reply.is_whole()
    assert await moved(front, "crash", "continued") == 1


async def test_a_drain_waits_its_time_and_for_a_place_to_go(engine, balancer, ask):
    leaving, late = await engine(), await engine()
    front = await balancer(leaving)
    replies = [await ask(front), await ask(front, stream=False)]
    await eventually(lambda: leaving.open == 2)
    await route(front, late, move_after_seconds=60)
    await leaving.sidecar.intend(draining=True)
    await asyncio.sleep(0.5)
    await route(front)
    await asyncio.sleep(0.5)
    assert (leaving.open, late.seen) == (2, [])
    await route(front, late, move_after_seconds=1)
    await leaving.sidecar.reaches(lambda state: state.drained and not state.cut)
    late.finish()
    assert await replies[0].is_whole()
    await replies[1].task
    assert b'"stop"' in replies[1].got
    assert [await moved(front, "drain", each) for each in ("continued", "resent")] == [1, 1]


async def test_a_near_deadline_does_not_wait_for_that_time(engine, balancer, ask):
    leaving, other = await engine(), await engine()
    reply = await ask(front := await balancer(leaving))
    await route(front, other, move_after_seconds=60)
    other.finish()
    await leaving.sidecar.intend(draining=True, deadline=datetime.now(UTC) + timedelta(seconds=3))
    assert await reply.is_whole()
    assert await moved(front, "deadline", "continued") == 1


async def test_a_drain_that_is_taken_back_moves_nothing(engine, balancer, ask):
    kept, late = await engine(), await engine()
    reply = await ask(front := await balancer(kept))
    for draining in (True, False):
        await kept.sidecar.intend(draining=draining)
        await asyncio.sleep(0.5)
    await route(front, kept, late)
    await asyncio.sleep(0.3)
    kept.finish()
    assert (await reply.is_whole(), late.seen) == (True, [])


@pytest.mark.parametrize("why", ["schema", "tool call", "another model", "ignores our field"])
async def test_what_cannot_be_continued_ends_where_it_is_or_with_an_error(
    engine, balancer, ask, why, monkeypatch
):
    monkeypatch.setattr(exchange, "SAME_ENGINE_SECONDS", 0.05)
    script = [b"a", CALL, *SCRIPT] if why == "tool call" else SCRIPT
    fields = {"response_format": {"type": "json_object"}} if why == "schema" else {}
    keys = {"engine-2": "other"} if why == "another model" else {}
    leaving, dying = await engine(script), await engine(script)
    other = await engine(script, ignores_prompt_ids=why == "ignores our field")
    other.finish()
    finishes = await ask(front := await balancer(leaving), **fields)
    await route(front, dying)
    fails = await ask(front, **fields)
    await route(front, other, model_keys=keys)
    await leaving.sidecar.intend(draining=True)
    await asyncio.sleep(1)
    leaving.finish()
    dying.finish("crash")
    assert await finishes.is_whole(script)
    await fails.task
    assert (fails.is_broken, b"secret" in fails.got) == (True, False)
    assert re.search("engine|model", await fails.error())
    assert await moved(front, "crash", "failed") == 1


async def test_a_reply_that_kills_engines_is_tried_on_three(engine, balancer, ask):
    engines = [await engine() for _ in range(5)]
    reply = await ask(front := await balancer(engines[0]))
    await route(front, *engines)
    for each in engines:
        each.finish("crash")
    assert "failed too often" in await reply.error()
    assert sum(len(each.seen) for each in engines) == 3


async def test_a_reply_waits_no_longer_than_the_queues_limit(engine, balancer, ask):
    only = await engine()
    reply = await ask(front := await balancer(only))
    await route(front, queue_timeout_seconds=1)
    only.finish("crash")
    assert "waited 1 s" in await reply.error()


async def test_an_aborted_response_that_is_not_streamed_is_sent_again(engine, balancer, ask):
    first, second = await engine(), await engine()
    reply = await ask(front := await balancer(first), stream=False)
    await eventually(lambda: first.seen)
    await route(front, first, second)
    second.finish()
    first.finish("abort")
    await reply.task
    assert b'"stop"' in reply.got


async def test_moved_replies_go_first_and_only_as_there_is_room(engine, balancer, ask):
    dying, other = await engine(), await engine()
    front = await balancer(dying)
    replies = [await ask(front) for _ in range(20)]
    await route(front)
    await ask(front, stream=False)
    await front.reaches(lambda state: state.load.queued == 1)
    await dying.sidecar.kill()
    await front.reaches(lambda state: state.load.queued == 21)
    prefilled, chat = asyncio.Event(), other.chat

    async def slow_prefill(request):
        other.waiting += 1
        await prefilled.wait()
        return await chat(request)

    async def gauges(_):
        return web.Response(text=f"vllm:num_requests_waiting {other.waiting * (not other.seen)}\n")

    other.waiting = 0
    other.sidecar.engine.routes |= {CHAT: slow_prefill, "/metrics": gauges}
    await route(front, other)
    await asyncio.sleep(1)
    assert 0 < other.waiting <= 8
    other.finish()
    prefilled.set()
    assert [await each.is_whole() for each in replies] == [True] * 20
    await eventually(lambda: len(other.seen) == 21)
    assert all(each["stream"] for each in other.seen[:12])


async def test_a_reply_leaves_a_machine_that_has_gone(engine, balancer, ask, monkeypatch):
    monkeypatch.setattr(members, "SILENT_SECONDS", 1.5)
    lost, sound = await engine(), await engine()
    reply, send = await ask(front := await balancer(lost)), Downstream.send
    sound.finish()
    await route(front, lost, sound)

    def unless_lost(self, piece):
        if self.transport.get_extra_info("sockname")[0] != lost.sidecar.ip:
            send(self, piece)

    monkeypatch.setattr(Downstream, "send", unless_lost)
    began = time.monotonic()
    assert await reply.is_whole()
    assert time.monotonic() - began < 3
    assert await moved(front, "lost", "continued") == 1


async def test_a_reply_leaves_an_engine_that_stands_still(engine, balancer, ask, monkeypatch):
    sound = await engine()
    reply = await ask(front := await balancer(frozen := await engine()))
    sound.finish()
    frozen.sidecar.engine.tokens = itertools.repeat(5)
    sound.sidecar.engine.tokens = itertools.count()
    frozen.sidecar.engine.thawed.clear()
    await route(front, frozen, sound)
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.05)
    assert await reply.is_whole()
    assert await moved(front, "stall", "continued") == 1


async def test_past_the_budget_a_reply_is_only_not_movable(engine, balancer, ask, monkeypatch):
    monkeypatch.setattr(moves, "BUDGET_BYTES", 300)
    monkeypatch.setattr(moves, "RECOUNT_SECONDS", 0.05)
    leaving, other = await engine(), await engine()
    front = await balancer(leaving)
    replies = [await ask(front), await ask(front), await ask(front, user="x" * 300)]
    monkeypatch.setattr(moves, "BUDGET_BYTES", 150)
    await asyncio.sleep(0.2)
    await route(front, other)
    await leaving.sidecar.intend(draining=True)
    await eventually(lambda: (leaving.open, other.open) == (2, 1))
    for each in (leaving, other):
        each.finish()
    assert [await each.is_whole() for each in replies] == [True] * 3
    assert await moved(front, "drain", "stayed") == 2


async def test_a_client_that_leaves_during_a_move_frees_both_engines(engine, balancer, ask):
    leaving, slow = await engine(), await engine()
    reply = await ask(front := await balancer(leaving))
    slow.sidecar.engine.routes[CHAT] = slow.sidecar.engine.complete
    slow.sidecar.engine.thawed.clear()
    await route(front, slow)
    await leaving.sidecar.intend(draining=True)
    await eventually(lambda: slow.sidecar.engine.probes)
    reply.task.cancel()
    await eventually(lambda: leaving.open == slow.sidecar.engine.probes == 0)


async def shrink(model):
    fake = model.sidecar.engine
    fake.size, fake.version = 3, "0.35.0"
    await model.sidecar.reaches(lambda state: state.placement and state.placement.size == 3)
    await model.sidecar.intend(ranks=2, behind_balancers=True)
    fake.prepared.set()


async def test_a_resize_sends_replies_to_another_engine(engine, balancer, ask):
    resized, other = await engine(**ELASTIC), await engine()
    reply = await ask(front := await balancer(resized))
    await route(front, resized, other)
    other.finish()
    await shrink(resized)
    assert await reply.is_whole()
    assert await moved(front, "resize", "continued") == 1


async def test_a_commit_is_noticed_with_no_request_to_be_turned_away(engine, balancer, ask):
    only = await engine(**ELASTIC)
    reply, fake = await ask(await balancer(only)), only.sidecar.engine
    await only.sidecar.intend(ranks=3, behind_balancers=True)
    await eventually(lambda: fake.resizes)
    assert only.open == 1
    fake.prepared.set()
    await eventually(lambda: not only.open, seconds=3)
    only.finish()
    fake.committed.set()
    assert await reply.is_whole()


@pytest.mark.parametrize("obstacle", [None, "a schema", "a direct client", "an older release"])
async def test_with_no_other_they_are_set_aside_if_all_can_be(engine, balancer, ask, obstacle):
    only = await engine(ignores_prompt_ids=obstacle == "an older release", **ELASTIC)
    fronts = [await balancer(only), await balancer(only)]
    for front, peer in (fronts, reversed(fronts)):
        await route(front, only, peers=[peer.ip])
    fields = {"response_format": {"type": "json_object"}} if obstacle == "a schema" else {}
    second = only.sidecar if obstacle == "a direct client" else fronts[1]
    replies = [await ask(fronts[0]), await ask(second, **fields)]
    await shrink(only)
    if obstacle:
        await asyncio.sleep(1.5)
        assert (only.open, only.sidecar.engine.resizes) == (2, [])
    else:
        await eventually(lambda: only.sidecar.engine.resizes and not only.open)
    only.finish()
    only.sidecar.engine.committed.set()
    assert [await each.is_whole() for each in replies] == [True, True]
    assert await moved(fronts[0], "resize", "continued") == (not obstacle)
