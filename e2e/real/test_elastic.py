"""vLLM's own wheel is resized, on Ray and without. Only its GPU worker is ours: see stand_in/."""

import asyncio
import math
import signal
import time

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from e2e.harness.namespace import identity
from e2e.real.build import MOE_PATH, build_elastic_image
from e2e.real.stand_in_clients import KINDS, load
from e2e.scenarios.steps import (
    failure_of,
    leader_of,
    moves_of,
    pod_url,
    progress_of,
    share_memory,
    stalled,
)
from llmscaler.engines import ENGINES

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.needs.with_args(build_elastic_image),
    # The client says so of /v1/completions.
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

NAME = "llm"
# Nearly all of it is Python starting, in one process after another.
START_SECONDS = 400
GROWTH_SECONDS = 300
# How long vLLM waits for a rank to join. No setting changes it.
JOIN_TIMEOUT_SECONDS = 300
WORKER = "ray::RayWorkerProc"
LOAD_FILE = "/tmp/load-seconds"


@pytest.fixture
def report(request, capsys):
    def say(text):
        with capsys.disabled():
            print(f"\n{request.node.name}: {text}")

    return say


async def serving(space, image, size, ranks_per_pod=1, env=(), backend=None, **spec):
    elastic = {"minRanksPerEngine": 2, "maxRanksPerEngine": 4, "ranksPerPod": ranks_per_pod}
    await space.deploy(
        NAME,
        model=MOE_PATH,
        replicas=size,
        engine={"image": image, "env": env},
        elastic=elastic | {"backend": backend},
        **spec,
    )
    await space.settled(NAME, size, START_SECONDS + GROWTH_SECONDS * (size > 2))
    return await space.url(NAME), leader_of(space)


async def every_rank_and_route_serves(space, replies, size):
    """The words of a reply name the rank that made them."""
    since = time.monotonic()

    def fresh():
        return [reply for reply in replies if reply.began > since and reply.ended and reply.whole]

    ranks = {f"r{rank}" for rank in range(size)}
    await space.until(
        lambda: (
            {reply.rank for reply in fresh()} == ranks
            and {(reply.route, reply.stream) for reply in fresh()} == KINDS
        ),
        f"whole replies of every kind from {size} ranks",
    )


def lost(replies):
    return [reply for reply in replies if not reply.whole]


def summary(replies):
    tokens = sum(reply.tokens for reply in replies if reply.whole)
    wait = max(reply.longest_wait for reply in replies if reply.stream)
    counts = f"{len(replies)} sent, {len(lost(replies))} lost, {tokens} tokens"
    return f"{counts}, longest wait {wait:.1f} s"


@pytest.mark.parametrize("backend", ["ray", "mp"])
async def test_every_resize_keeps_every_token_and_the_leader(space, image, report, backend):
    url, leader = await serving(space, image, 2, backend=backend)
    before = identity(space.all_pods[leader])
    async with aiohttp.request("GET", f"{url}/version") as reply:
        assert (await reply.json())["version"] == ENGINES["vllm"].default_image.partition(":v")[2]
    async with load(url) as replies:
        await every_rank_and_route_serves(space, replies, 2)
        for size in (3, 4, 3, 2, 4, 2):
            began = time.monotonic()
            await space.scale(NAME, size)
            await space.settled(NAME, size, GROWTH_SECONDS)
            took = time.monotonic() - began
            await every_rank_and_route_serves(space, replies, size)
            wait = max(r.longest_wait for r in replies if r.stream and r.began > began)
            report(f"to {size} ranks in {took:.0f} s, with a pause of {wait:.1f} s")
    report(summary(replies))
    assert lost(replies) == []
    assert identity(space.all_pods[leader]) == before
    assert (len(space.events("GPUReleased")), space.departures.out_of_order()) == (4, {})


async def test_behind_a_balancer_long_replies_are_set_aside_and_none_is_lost(space, image, report):
    url, leader = await serving(space, image, 2, balancer={})
    before = identity(space.all_pods[leader])
    streams = [("chat", True), ("completions", True)] * 2
    async with (
        # Of two minutes.
        load(url, streams, (2400,), may_move=True) as long,
        load(url, may_move=True) as short,
    ):
        for size in (3, 4, 3, 2, 4, 2):
            began = time.monotonic()
            await space.scale(NAME, size)
            await space.settled(NAME, size, GROWTH_SECONDS)
            took = time.monotonic() - began
            await asyncio.sleep(5)
            wait = max(r.longest_wait for r in short if r.stream and (r.ended or math.inf) > began)
            report(f"to {size} ranks in {took:.0f} s, with a pause of {wait:.1f} s")
    moves = await moves_of(space)
    report(f"long: {summary(long)}; short: {summary(short)}; moves: {dict(moves)}")
    assert lost(long + short) == []
    assert moves["resize", "continued"] >= 12
    assert max(reply.longest_wait for reply in short if reply.stream) < 60
    assert identity(space.all_pods[leader]) == before


async def test_a_rank_that_lingers_blocks_growth_onto_its_gpu(space, image, report):
    url, pod = await serving(space, image, 3, 3, gpu={"release": {"timeoutSeconds": 10}})
    before = identity(space.all_pods[pod])
    # Which rank has which GPU is Ray's choice. Only the removed one's memory changes hands.
    devices, node = (
        progress_of(space.all_pods[pod])["devices"],
        space.all_pods[pod]["spec"]["nodeName"],
    )
    for number, device in enumerate(devices):
        await share_memory(space, f"sharer-{number}", node, device, 900)
    async with load(url) as replies:
        await space.scale(NAME, 2)
        await space.until(lambda: space.events("RankGPULeaked"))
        await space.scale(NAME, 3)
        message = await stalled(space, "GPUInUse")
        assert "3 GPUs are in use, but its ranks need 2" in message
        sharers = [f"sharer-{number}" for number in range(len(devices))]
        [holder] = (name for name in sharers if space.all_pods[name]["metadata"]["uid"] in message)
        await asyncio.sleep(15)
        assert await ranks_in_ray(space, pod) == 2
        await space.kubectl("delete", "pod", *sharers)
        await space.settled(NAME, 3, GROWTH_SECONDS)
        await every_rank_and_route_serves(space, replies, 3)
    report(f"{summary(replies)}; {holder}: {message}")
    assert lost(replies) == []
    assert identity(space.all_pods[pod]) == before
    assert len(space.events("RankGPUReleased")) == 1


async def ranks_in_ray(space, leader):
    groups = await space.kubectl(
        *("exec", leader, "--", "ray", "list", "placement-groups"),
        *("--address=http://127.0.0.1:8265", "--filter=state=CREATED", "--format=json"),
    )
    return groups.count("dp_rank_")


async def kill_worker(space, pod):
    await space.signal_process(pod, WORKER, signal.SIGKILL)
    return time.monotonic()


async def is_given_up_within_30_s(space, leader, since):
    await space.until(lambda: failure_of(space, leader), "the engine to be given up", 30)
    assert time.monotonic() - since < 30
    return time.monotonic() - since


async def is_replaced(space, leader, size):
    seconds = START_SECONDS + GROWTH_SECONDS * (size > 2)
    await space.until(lambda: leader not in space.all_pods, "the old leader to go", seconds)
    await space.settled(NAME, size, seconds)


async def growing_slowly(space, load_seconds):
    """Asks for a third rank, and returns its pod once the rank is loading."""
    before = set(space.pods(NAME))
    await space.scale(NAME, 3)
    [joiner] = await space.until(lambda: set(space.pods(NAME)) - before)
    # Its core takes many seconds to start, and only then its worker.
    await space.until(lambda: phase_of_the_engine(space) == "Resizing", seconds=GROWTH_SECONDS)
    await space.kubectl("exec", "-i", joiner, "--", "tee", LOAD_FILE, stdin=str(load_seconds))
    async with asyncio.timeout(GROWTH_SECONDS):
        # The worker takes the file away as it begins.
        while await space.kubectl("exec", joiner, "--", "find", "/tmp", "-path", LOAD_FILE):
            await asyncio.sleep(2)
    return joiner


def phase_of_the_engine(space):
    [engine] = space.deployments[NAME]["status"]["engines"]
    return engine["phase"]


def assert_only_open_requests_were_lost(replies, by):
    """Each client had one in the engine when it died, and none is left hanging."""
    assert len(lost(replies)) <= len(KINDS)
    assert all(reply.ended < by for reply in lost(replies))


async def test_a_worker_is_killed_at_rest(space, image, report):
    url, leader = await serving(space, image, 2)
    [follower] = set(space.pods(NAME)) - {leader}
    killed = await kill_worker(space, follower)
    assert await ranks_in_ray(space, leader) == 2
    noticed = await is_given_up_within_30_s(space, leader, killed)
    async with aiohttp.request("GET", f"{pod_url(space, leader)}/health") as reply:
        assert reply.status == 200
    assert "of rank 1 has died" in failure_of(space, leader)
    async with load(url) as replies:
        await is_replaced(space, leader, 2)
        whole_again = time.monotonic() - killed
        await every_rank_and_route_serves(space, replies, 2)
    report(f"given up after {noticed:.0f} s, whole after {whole_again:.0f} s; {summary(replies)}")
    assert lost(replies) == [], "requests wait for the replacement"


async def test_a_worker_is_killed_during_a_resize_call(space, image, report):
    url, leader = await serving(space, image, 2)
    [follower] = set(space.pods(NAME)) - {leader}
    async with load(url) as replies:
        await growing_slowly(space, 120)
        killed = await kill_worker(space, follower)
        noticed = await is_given_up_within_30_s(space, leader, killed)
        async with aiohttp.request("GET", f"{pod_url(space, leader)}/health") as reply:
            assert reply.status == 200
        assert await ranks_in_ray(space, leader) == 3
        assert "of rank 1 has died" in failure_of(space, leader)
        await is_replaced(space, leader, 3)
        whole_again = time.monotonic() - killed
        await every_rank_and_route_serves(space, replies, 3)
    report(f"given up after {noticed:.0f} s, whole after {whole_again:.0f} s; {summary(replies)}")
    assert_only_open_requests_were_lost(replies, by=killed + 30)


async def test_a_joining_rank_dies(space, image, report):
    url, leader = await serving(space, image, 2)
    async with load(url) as replies:
        killed = await kill_worker(space, await growing_slowly(space, 120))
        noticed = await is_given_up_within_30_s(space, leader, killed)
        cause = failure_of(space, leader)
        await is_replaced(space, leader, 3)
        whole_again = time.monotonic() - killed
        await every_rank_and_route_serves(space, replies, 3)
    report(f"given up after {noticed:.0f} s, whole after {whole_again:.0f} s; {summary(replies)}")
    report(cause)
    # The weights' transfer breaks off, and vLLM lets that error end the ranks that serve.
    assert "has died" in cause
    assert_only_open_requests_were_lost(replies, by=killed + 30)


async def test_a_rank_takes_longer_to_join_than_vllm_waits(space, image, report):
    url, leader = await serving(space, image, 2)
    async with load(url) as replies:
        asked = time.monotonic()
        await growing_slowly(space, JOIN_TIMEOUT_SECONDS + 60)
        began = time.monotonic()
        cause = await space.until(
            lambda: failure_of(space, leader), seconds=JOIN_TIMEOUT_SECONDS + 60
        )
        noticed = time.monotonic() - began
        await is_replaced(space, leader, 3)
        whole_again = time.monotonic() - began
        await every_rank_and_route_serves(space, replies, 3)
    report(f"given up after {noticed:.0f} s, whole after {whole_again:.0f} s; {summary(replies)}")
    report(cause)
    assert began + noticed - asked > JOIN_TIMEOUT_SECONDS
    assert_only_open_requests_were_lost(replies, by=began + noticed + 5)


async def test_a_pause_of_35_s_costs_no_reply_and_no_pod(space, image, report):
    url, leader = await serving(space, image, 2, 2)
    before = identity(space.all_pods[leader])
    async with load(url) as replies:
        await every_rank_and_route_serves(space, replies, 2)
        await space.signal_process(leader, WORKER, signal.SIGSTOP)
        await asyncio.sleep(35)
        assert space.condition(NAME, "Reconciling")["reason"] == "EngineUnresponsive"
        await space.signal_process(leader, WORKER, signal.SIGCONT)
        await space.settled(NAME, 2, 15)
        await every_rank_and_route_serves(space, replies, 2)
    report(summary(replies))
    assert lost(replies) == []
    assert (identity(space.all_pods[leader]), space.events("Draining")) == (before, [])


async def test_probes_are_few_and_a_drain_waits_for_a_background_response(space, image, report):
    store = [{"name": "VLLM_ENABLE_RESPONSES_API_STORE", "value": "1"}]
    url, leader = await serving(space, image, 2, 2, env=store)
    metrics = f"{pod_url(space, leader)}/metrics"
    before = await total(metrics, "request_success_total")
    await asyncio.sleep(60)
    probes = await total(metrics, "request_success_total") - before
    assert 1 <= probes <= 3

    job = {"model": MOE_PATH, "input": "Go on.", "max_output_tokens": 600, "background": True}
    began, before = time.monotonic(), await total(metrics, "generation_tokens_total")
    async with aiohttp.request("POST", f"{url}/v1/responses", json=job) as reply:
        assert (await reply.json())["status"] == "queued"
    await space.scale(NAME, 0)
    # This fails if the engine is stopped first.
    while await total(metrics, "generation_tokens_total") - before < 600:
        await asyncio.sleep(0.1)
    await space.settled(NAME, 0)
    report(f"{probes:.0f} probes in an idle minute; gone after {time.monotonic() - began:.0f} s")
    assert space.events("RequestsCut") == []


async def total(url, name):
    async with aiohttp.request("GET", url, raise_for_status=True) as reply:
        families = text_string_to_metric_families(await reply.text())
    return sum(
        each.value for one in families for each in one.samples if each.name == f"vllm:{name}"
    )
