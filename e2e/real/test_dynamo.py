"""Dynamo's real frontend and mocker in an LLMDeployment's pods."""

import asyncio
import ipaddress
import signal
import time

import aiohttp
import pytest

from e2e.harness.namespace import identity
from e2e.real.build import DYNAMO_WORKER, MODEL_PATH, build_dynamo_image
from e2e.real.clients import Clients
from llmscaler.api import names

pytestmark = [pytest.mark.timeout(900), pytest.mark.needs.with_args(build_dynamo_image)]

NAME = "dynamo"
KEY = "sesame"


async def deploy(space, image, replicas):
    await space.kubectl("create", "secret", "generic", "key", f"--from-literal=key={KEY}")
    engine = {
        "type": "dynamo",
        "image": image,
        "command": DYNAMO_WORKER,
        "apiKeySecretRef": {"name": "key", "key": "key"},
    }
    await space.deploy(NAME, model=MODEL_PATH, replicas=replicas, engine=engine)
    await space.settled(NAME, replicas)
    return await space.url(NAME)


async def test_a_scale_down_loses_nothing(space, image, capsys):
    url = await deploy(space, image, replicas=2)
    async with Clients.of(url, api_key=KEY, lists_tokens=False) as clients:
        # The Service picks a pod for each client at random.
        while min((await space.requests_by_pod(NAME)).values()) < 3:
            clients.add(stream=len(clients) % 2 == 0)
            await asyncio.sleep(0.3)
        await space.until(lambda: clients.both_kinds_served(0), "the first replies")
        await space.scale(NAME, 1)
        [leaving] = await space.until(lambda: list(space.departures.versions), "a gate to close")
        running = (await space.requests_by_pod(NAME))[leaving]
        await space.settled(NAME, 1)
        alone = time.monotonic()
        await space.until(lambda: clients.both_kinds_served(alone), "replies from the other pod")

    with capsys.disabled():
        print(
            f"\nDynamo, 2 → 1 under {len(clients)} clients: {len(clients.requests)} sent, "
            f"{len(clients.lost())} lost; the departing pod had {running}"
        )
    assert running > 0
    assert clients.lost() == []
    assert space.departures.out_of_order() == {}


async def test_it_is_closed_to_strangers_and_outlives_either_process(space, image):
    url = await deploy(space, image, replicas=1)
    [name] = space.pods(NAME)
    assert await status_of(url, "/v1/completions", KEY) == 200
    assert await status_of(url, "/v1/completions", "wrong") == 401
    assert await status_of(url, "/busy_threshold", KEY) == 404
    assert await open_ports(space, name) == {names.PROXY_PORT, names.CONTROL_PORT}
    # Only the worker's page has this gauge.
    async with asyncio.timeout(60):
        while (await state_of(space.all_pods[name]))["load"].get("kvCache") is None:
            await asyncio.sleep(0.2)

    # Both also name the launcher, which as PID 1 does not get the signal.
    for process in ("dynamo.frontend", "worker.py"):
        before = identity(space.all_pods[name])
        await space.signal_process(name, process, signal.SIGKILL)
        await space.until(lambda old=before: identity(space.all_pods[name]) != old, "a restart")
        async with asyncio.timeout(120):
            while not await serves_again(space.all_pods[name]):
                await asyncio.sleep(0.5)


async def status_of(url, path, key):
    body = {"model": MODEL_PATH, "prompt": "Hello", "max_tokens": 1}
    headers = {"Authorization": f"Bearer {key}"}
    async with aiohttp.request("POST", url + path, json=body, headers=headers) as reply:
        return reply.status


async def state_of(pod):
    url = f"http://{pod['status']['podIP']}:{names.CONTROL_PORT}/state"
    async with aiohttp.request("GET", url) as reply:
        return await reply.json()


async def serves_again(pod):
    url = f"http://{pod['status']['podIP']}:{names.PROXY_PORT}"
    return await status_of(url, "/v1/completions", KEY) == 200


async def open_ports(space, pod):
    """The TCP ports on which the pod listens beyond loopback."""
    tables = await space.kubectl("exec", pod, "--", "sh", "-c", "cat /proc/net/tcp*")
    ports = set()
    for _, local, _, state, *_ in map(str.split, tables.splitlines()):
        if state == "0A":
            address, port = local.split(":")
            # In words of four bytes, each with its lowest byte first.
            words = [bytes.fromhex(address[at : at + 8])[::-1] for at in range(0, len(address), 8)]
            if not ipaddress.ip_address(b"".join(words)).is_loopback:
                ports.add(int(port, 16))
    return ports
