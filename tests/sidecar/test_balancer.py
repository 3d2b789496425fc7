"""Whole balancers before whole sidecars, whose engines have a few slots each."""

import asyncio
import itertools
import json
import time

import aiohttp
import pytest
from aiohttp import web

from llmscaler.api import sidecar as routes
from llmscaler.api.progress import Progress
from llmscaler.api.sidecar import Balancing, Intent
from llmscaler.sidecar.balancer import members
from llmscaler.sidecar.http.downstream import Downstream
from llmscaler.sidecar.proxy import marks
from llmscaler.sidecar.roles import serving
from tests.sidecar.rig import eventually

CHAT = "/v1/chat/completions"


class Slots:
    """Like vLLM, it sends a 200 at once. A reply ends when the test lets one end."""

    def __init__(self, sidecar, count):
        self.sidecar, self.seen, self.running, self.waiting = sidecar, [], 0, 0
        self.slots, self.ends, self.fault = asyncio.Semaphore(count), asyncio.Semaphore(0), None
        sidecar.engine.routes |= {CHAT: self.chat, "/metrics": self.metrics}

    def finish(self, count=1000):
        for _ in range(count):
            self.ends.release()

    async def metrics(self, _):
        gauges = {"waiting": self.waiting, "running": self.running}
        return web.Response(text="".join(f"vllm:num_requests_{k} {v}\n" for k, v in gauges.items()))

    async def chat(self, request):
        self.seen.append(json.loads(await request.content.read()))
        if isinstance(self.fault, int):
            return web.Response(status=self.fault)
        response = web.StreamResponse()
        await response.prepare(request)
        if self.fault == "crash":
            request.transport.abort()
        elif self.fault:
            await response.write(self.fault)
        else:
            await self.generate(response)
        return response

    async def generate(self, response):
        self.waiting += 1
        try:
            await self.slots.acquire()
        finally:
            self.waiting -= 1
        self.running += 1
        try:
            await response.write(b"first\n")
            await self.ends.acquire()
            await response.write(b"last\n")
        finally:
            self.running -= 1
            self.slots.release()


@pytest.fixture
async def engine(start_sidecar):
    numbers = itertools.count()

    async def start(slots=2, **config):
        return Slots(await start_sidecar(uid=f"engine-{next(numbers)}", **config), slots)

    return start


@pytest.fixture
async def balancer(start_sidecar):
    async def start(*engines, config=None, **fields):
        started = await start_sidecar(works=False, role="Balancer", **config or {})
        await tell(started, *engines, **fields)
        return started

    return start


@pytest.fixture
async def ask():
    tasks = []
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def send(target, key, body):
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            async with session.post(target.url + CHAT, json=body, headers=headers) as reply:
                return reply.status, await reply.read()

        def start(target, key=None, **body):
            tasks.append(asyncio.create_task(send(target, key, body)))
            return tasks[-1]

        yield start
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def balancing(*engines, uid=None, **fields):
    limits = {"max_queued_requests": 100, "queue_timeout_seconds": 60}
    return Balancing(
        members={each.sidecar.ip: uid or each.sidecar.uid for each in engines}, **limits | fields
    )


async def tell(balancer, *engines, **fields):
    await balancer.intend(balancing=balancing(*engines, **fields))
    if "uid" not in fields:
        await sees(balancer, down=0)


async def metric(pod, name, label):
    async with pod.session.get(f"{pod.control}/metrics") as reply:
        lines = (await reply.text()).splitlines()
    return sum(float(n.split()[-1]) for n in lines if n.startswith(name + "{") and label in n)


async def sees(balancer, down):
    async def look():
        return await metric(balancer, "llmscaler_balancer_engines", "down") == down

    await eventually(look)


async def queues(balancer, count):
    await balancer.reaches(lambda state: state.load.queued == count)


async def fill(balancer, engine, ask):
    """Until the engine has shown a queue, and gets no more."""
    requests = [ask(balancer) for _ in range(12)]
    await engine.sidecar.reaches(lambda state: state.load.waiting_in_engine)
    await balancer.reaches(lambda state: state.load.queued == 12 - len(engine.seen) > 0)
    return requests


WHOLE = (200, b"first\nlast\n")


async def test_a_backlog_waits_for_whichever_engine_has_room(engine, balancer, ask):
    first, late = await engine(), await engine()
    front = await balancer(first)
    requests = [ask(front) for _ in range(30)]
    await first.sidecar.reaches(lambda state: state.load.waiting_in_engine)
    late.finish()
    await tell(front, first, late)
    await eventually(lambda: len(first.seen) + len(late.seen) == 30)
    assert len(first.seen) <= 6
    first.finish()
    assert await asyncio.gather(*requests) == [WHOLE] * 30


async def test_a_request_that_no_balancer_has_marked_is_served_however_full(engine, balancer, ask):
    only = await engine()
    await fill(await balancer(only), only, ask)
    ask(only.sidecar, direct=True)
    await eventually(lambda: {"direct": True} in only.seen)


async def test_neither_of_two_queues_starves(engine, balancer, ask):
    only = await engine(slots=1)
    busy, quiet = await balancer(only), await balancer(only)
    await tell(busy, only, peers=[quiet.ip])
    await tell(quiet, only, peers=[busy.ip])
    await fill(busy, only, ask)
    for name, front in (("quiet", quiet), ("later", busy)):
        await asyncio.sleep(0.3)
        before = (await front.state()).load.queued
        for _ in range(6):
            ask(front, name=name)
        await queues(front, before + 6)
    while len(only.seen) < 24:
        only.finish(1)
        await asyncio.sleep(0.1)
    order = [each.get("name") for each in only.seen]
    assert order[:10] == [None] * 10
    assert order[-4:] == ["later"] * 4


async def test_two_balancers_send_a_conversation_to_the_same_engine(engine, balancer, ask):
    engines = [await engine() for _ in range(3)]
    fronts = [await balancer(*engines), await balancer(*reversed(engines))]
    for each in engines:
        each.finish()
    for topic in range(12):
        turns = [{"role": "user", "content": f"topic {topic}"}]
        for front in fronts * 2:
            assert await ask(front, messages=turns, topic=topic) == WHOLE
            turns += [{"role": "assistant", "content": "yes"}, {"role": "user", "content": "and?"}]
    homes = {(body["topic"], each) for each in engines for body in each.seen}
    assert len(homes) == 12


DEAD = b'data: {"error": {"message": "dead", "code": 500}}\n\n'


@pytest.mark.parametrize("fault", ["crash", 500, 503, 401, 429, DEAD])
async def test_a_failure_before_the_first_byte_goes_to_another_engine(engine, balancer, ask, fault):
    broken, sound = await engine(), await engine()
    broken.fault = fault
    sound.finish()
    front = await balancer(broken, sound)
    assert [await ask(front) for _ in range(4)] == [WHOLE] * 4
    assert broken.seen


@pytest.mark.parametrize("fault", [400, DEAD.replace(b"500", b"400")])
async def test_a_bad_request_is_tried_once(engine, balancer, ask, fault):
    engines = [await engine(), await engine()]
    for each in engines:
        each.fault = fault
    assert await ask(await balancer(*engines)) in ((fault, b""), (200, fault))
    assert sum(len(each.seen) for each in engines) == 1


async def test_a_request_that_kills_engines_is_tried_on_three(engine, balancer, ask):
    engines = [await engine() for _ in range(5)]
    for each in engines:
        each.fault = "crash"
    status, _ = await ask(await balancer(*engines))
    assert (status, sorted(len(each.seen) for each in engines)) == (502, [0, 0, 1, 1, 1])


async def test_requests_on_a_machine_that_has_gone_move_on(engine, balancer, ask, monkeypatch):
    monkeypatch.setattr(members, "SILENT_SECONDS", 1.5)
    monkeypatch.setattr(members, "LOST_SECONDS", 2)
    lost, sound = await engine(slots=0), await engine()
    front, send = await balancer(lost), Downstream.send
    request = ask(front)
    await eventually(lambda: lost.seen)
    sound.finish()
    await tell(front, sound)

    def unless_lost(self, piece):
        if self.transport.get_extra_info("sockname")[0] != lost.sidecar.ip:
            send(self, piece)

    # Its connections stay open, and nothing more comes from it.
    monkeypatch.setattr(Downstream, "send", unless_lost)
    assert await request == WHOLE


async def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_place(balancer, ask):
    front = await balancer(max_queued_requests=2, queue_timeout_seconds=2)
    leaves, stays = ask(front), ask(front)
    await queues(front, 2)
    status, body, headers = await front.echo()
    assert (status, headers["Retry-After"], b"too many requests" in body) == (503, "5", True)
    leaves.cancel()
    await queues(front, 1)
    for status, body in await asyncio.gather(ask(front), stays):
        assert (status, b"waited 2 s" in body) == (503, True)


async def test_a_body_too_large_to_keep_is_refused_or_streamed(engine, balancer):
    front, large = await balancer(), b"x" * 65 * 2**20
    status, body, _ = await front.echo(large)
    assert (status, b"too many bytes" in body) == (503, True)
    await tell(front, await engine())
    assert (await front.echo(large))[:2] == (200, large)


async def test_a_wrong_key_takes_no_place_and_any_key_of_an_engine_does(
    engine, balancer, ask, tmp_path
):
    older, newer = await engine(engine="sglang", api_key="old"), await engine(engine="sglang")
    (stored := tmp_path / "key").write_text("next\n")
    front = await balancer(config={"engine": "sglang", "api_key_path": str(stored)})
    assert [(await ask(front, key))[0] for key in (None, "key")] == [401, 401]
    for path, status in (("/v1/models", 401), ("/health", 200)):
        async with front.session.get(front.url + path) as reply:
            assert reply.status == status
    held = ask(front, "next")
    await queues(front, 1)
    held.cancel()
    await tell(front, older, newer)
    for each in (older, newer):
        each.finish()
    assert [await ask(front, key) for key in ("old", "key") * 2] == [WHOLE] * 4
    retries = await metric(front, "llmscaler_balancer_retries_total", "key")
    assert [(await ask(front, key))[0] for key in (None, "wrong")] == [401, 401]
    assert await metric(front, "llmscaler_balancer_retries_total", "key") == retries


async def test_another_pod_at_a_members_address_gets_nothing(engine, balancer, ask):
    stranger = await engine()
    front = await balancer(stranger, uid="gone", queue_timeout_seconds=1)
    assert ((await ask(front))[0], await front.ready()) == (503, False)
    headers = {"X-Llmscaler-Balancer": "gone;final"}
    assert (await stranger.sidecar.echo(headers=headers))[0] == 503
    assert stranger.seen == []


async def test_a_restart_needs_no_operator_and_dead_engines_are_dropped(
    engine, start_sidecar, ask, tmp_path
):
    dead, alive = await engine(), await engine()
    (stored := tmp_path / "progress.json").write_text("")
    front = await start_sidecar(works=False, role="Balancer", progress_path=str(stored))
    assert not await front.ready()
    stored.write_text(Progress(intent=Intent(serial=7, balancing=balancing(dead, alive))).to_json())
    await dead.sidecar.kill()
    await front.restart()
    await eventually(front.ready)
    alive.finish()
    assert [await ask(front) for _ in range(3)] == [WHOLE] * 3


async def test_a_draining_engine_is_sent_nothing_and_needs_no_quiet_time(
    engine, balancer, ask, monkeypatch
):
    leaving, called, stays = await engine(), await engine(), await engine()
    monkeypatch.setattr(serving, "QUIET_SECONDS", 2)
    front = await balancer(leaving, called, stays)
    for each in (leaving, called):
        await each.sidecar.intend(behind_balancers=True)
        each.finish()
    stays.finish()
    assert [await ask(front) for _ in range(3)] == [WHOLE] * 3
    assert await ask(called.sidecar) == WHOLE
    await asyncio.sleep(2)
    began, before = time.monotonic(), len(leaving.seen)
    for each in (leaving, called):
        await each.sidecar.intend(behind_balancers=True, draining=True)
    assert (await leaving.sidecar.state()).drained
    assert await asyncio.gather(*(ask(front) for _ in range(6))) == [WHOLE] * 6
    await called.sidecar.reaches(lambda state: state.drained)
    assert (len(leaving.seen), time.monotonic() - began >= 2) == (before, True)


async def test_a_resize_turns_a_request_back_to_the_queue(engine, balancer, ask):
    paused, other = await engine(), await engine()
    paused.sidecar.engine.gate_shut = True
    front = await balancer(paused)
    request = ask(front)
    await eventually(lambda: metric(front, "llmscaler_balancer_retries_total", "refused"))
    other.finish()
    await tell(front, paused, other)
    assert await request == WHOLE
    assert not await metric(paused.sidecar, "llmscaler_replies_total", "503")


async def test_an_older_sidecar_is_limited_by_the_balancers_own_count(
    engine, balancer, ask, monkeypatch
):
    with monkeypatch.context() as older:
        older.setattr(routes, "LOAD_PATH", "/elsewhere")
        old = await engine()
    monkeypatch.setattr(marks, "mark_of", lambda request: None)
    front = await balancer(old)
    requests = await fill(front, old, ask)
    assert len(old.seen) <= 8
    old.finish()
    assert await asyncio.gather(*requests) == [WHOLE] * 12


async def test_a_websocket_passes(engine, balancer):
    async def echo(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_str(await socket.receive_str())
        return socket

    only = await engine()
    only.sidecar.engine.routes["/v1/realtime"] = echo
    front = await balancer(only)
    async with front.session.ws_connect(f"{front.url}/v1/realtime") as socket:
        await socket.send_str("hello")
        assert await socket.receive_str() == "hello"


async def test_asleep_it_lists_what_it_is_told(balancer):
    front = await balancer(models=[{"id": "a", "max_model_len": 9}, {"id": "b"}])
    async with front.session.get(f"{front.url}/v1/models") as reply:
        listed = (await reply.json())["data"]
    assert [(each["id"], each.get("max_model_len")) for each in listed] == [("a", 9), ("b", None)]
