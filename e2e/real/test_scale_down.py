"""Real vLLM leaving: scaled down beside a plain Deployment, and with its core frozen."""

import asyncio
import signal
import time

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from e2e.harness.departures import condition
from e2e.harness.namespace import identity
from e2e.real.build import MODEL_PATH, build_vllm_image
from e2e.real.clients import REPLY_TIMEOUT_SECONDS, Clients

pytestmark = [pytest.mark.timeout(1800), pytest.mark.needs.with_args(build_vllm_image)]

NAME = "smol"
PORT = 8000
FLAGS = ["--max-model-len=512", "--enforce-eager", "--dtype=float32"]
START_SECONDS = 600
# A client that began a reply before the drain sends one more request before it moves.
LEAVE_SECONDS = 2 * REPLY_TIMEOUT_SECONDS
REQUESTS_PER_POD = 3


async def test_an_llmdeployment_loses_nothing(space, image, capsys):
    engine = {"image": image, "args": FLAGS}
    await space.deploy(NAME, model=MODEL_PATH, replicas=2, engine=engine, gpu={"perRank": 0})
    pods = await two_ready_pods(space)
    async with Clients.of(await space.url(NAME)) as clients:
        await occupy(space, clients, pods)
        await space.scale(NAME, 1)
        [leaving] = await space.until(lambda: list(space.departures.versions), "a gate to close")
        drain_began, running = time.monotonic(), await requests_running(pods[leaving])
        await see_off(space, clients, leaving)

    with capsys.disabled():
        print(summary("LLMDeployment", clients, running, drain_began))
    assert running > 0
    assert clients.lost() == []
    assert space.departures.order(leaving)[:2] == ("gate closed", "drained")
    [(name, survivor)] = space.all_pods.items()
    assert identity(survivor) == identity(pods[name])


async def test_a_plain_deployment_loses_its_open_requests(space, image, capsys):
    await space.apply(*plain_deployment(image))
    pods = await two_ready_pods(space)
    async with Clients.of(await space.url(NAME)) as clients:
        await occupy(space, clients, pods)
        # Asked beforehand: after SIGTERM the engine no longer answers.
        running = {name: await requests_running(pod) for name, pod in pods.items()}
        scaled = time.monotonic()
        await space.kubectl("scale", "deployment", NAME, "--replicas=1")
        [leaving] = await space.until(lambda: deleted(space, pods), "a pod to be deleted")
        await see_off(space, clients, leaving)

    with capsys.disabled():
        print(summary("Plain Deployment", clients, running[leaving], scaled))
    lost = clients.lost()
    assert [request for request in lost if request.ended < scaled] == []
    assert any(request.open_at(scaled) for request in lost)


async def test_a_frozen_engine_core_is_noticed_and_replaced(space, image, capsys):
    engine = {"image": image, "args": FLAGS}
    health = {"unresponsiveSeconds": 40}
    await space.deploy(NAME, model=MODEL_PATH, engine=engine, gpu={"perRank": 0}, health=health)
    await space.until(lambda: is_ready(space, but=None), "the engine to start", START_SECONDS)
    [(frozen, pod)] = space.all_pods.items()
    async with Clients.of(await space.url(NAME)) as clients:
        await occupy(space, clients, {frozen: pod})
        await space.signal_process(frozen, "VLLM::EngineCore", signal.SIGSTOP)
        began = time.monotonic()
        async with aiohttp.request(
            "GET", f"http://{pod['status']['podIP']}:{PORT}/health"
        ) as reply:
            assert reply.status == 200
        await space.until(lambda: space.condition(NAME, "Ready")["status"] == "False", seconds=30)
        noticed = time.monotonic() - began
        await space.until(lambda: frozen in space.departures.versions, "its gate to close", 30)
        assert time.monotonic() - began >= 39
    await space.until(lambda: frozen not in space.all_pods, "the frozen pod to go")
    gone = time.monotonic() - began
    await space.until(lambda: is_ready(space, but=frozen), "a replacement", START_SECONDS)
    with capsys.disabled():
        print(f"\nFrozen engine core: reported after {noticed:.1f} s, gone after {gone:.1f} s")
    assert "unresponsive" in space.events("Draining")[0]


def is_ready(space, but):
    others = (pod for name, pod in space.all_pods.items() if name != but)
    return any(condition(pod, "Ready").get("status") == "True" for pod in others)


def plain_deployment(image):
    labels = {"app": NAME}
    container = {
        "name": "engine",
        "image": image,
        "args": [MODEL_PATH, f"--port={PORT}", *FLAGS],
        "readinessProbe": {
            "httpGet": {"path": "/health", "port": PORT},
            "periodSeconds": 2,
            "timeoutSeconds": 5,
        },
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    pod = {
        "containers": [container],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
    deployment = {
        "replicas": 2,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    service = {"selector": labels, "ports": [{"port": PORT}]}
    metadata = {"name": NAME}
    return [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
    ]


async def two_ready_pods(space):
    def both_are_ready():
        ready = [condition(pod, "Ready").get("status") for pod in space.all_pods.values()]
        return ready == ["True", "True"]

    await space.until(both_are_ready, "two engines to start", START_SECONDS)
    return dict(space.all_pods)


def deleted(space, pods):
    staying = {n for n, pod in space.all_pods.items() if "deletionTimestamp" not in pod["metadata"]}
    return set(pods) - staying


async def requests_running(pod):
    """By vLLM's own gauge, which owes nothing to llmscaler's count."""
    url = f"http://{pod['status']['podIP']}:{PORT}/metrics"
    async with aiohttp.request("GET", url, raise_for_status=True) as response:
        families = text_string_to_metric_families(await response.text())
    gauge = next(family for family in families if family.name == "vllm:num_requests_running")
    return int(sum(sample.value for sample in gauge.samples))


async def occupy(space, clients, pods):
    """Add clients until every pod is busy: the Service picks a pod for each at random."""
    while True:
        for stream in (True, False):
            clients.add(stream=stream)
        async with asyncio.timeout(REPLY_TIMEOUT_SECONDS):
            # The gauge lags, and until it has caught up it says nothing of where they went.
            while sum(running := [await requests_running(p) for p in pods.values()]) < len(clients):
                await asyncio.sleep(0.3)
        if min(running) >= REQUESTS_PER_POD:
            break
    await both_kinds_are_served(space, clients, since=0)


async def see_off(space, clients, leaving):
    """Keep up the load until the pod is gone and the other has been seen to serve alone."""
    await space.until(lambda: leaving not in space.all_pods, f"{leaving} to go", LEAVE_SECONDS)
    await both_kinds_are_served(space, clients, since=time.monotonic())


async def both_kinds_are_served(space, clients, since):
    what = "a whole reply, streamed and not"
    await space.until(lambda: clients.both_kinds_served(since), what, 2 * REPLY_TIMEOUT_SECONDS)


def summary(title, clients, running, moment):
    lost = clients.lost()
    were_open = [request for request in lost if request.open_at(moment)]
    lines = [
        f"\n{title}, 2 → 1 under {len(clients)} clients: {len(clients.requests)} sent, "
        f"{len(lost)} lost ({len(were_open)} of them open as it began); "
        f"the departing pod was running {running}",
        *(
            f"  {'streamed' if each.stream else 'unstreamed'}: {each.received} of {each.tokens} "
            f"tokens, ended {each.ended - moment:.0f} s later, {each.error or each.finish_reason}"
            for each in were_open
        ),
    ]
    return "\n".join(lines)
