"""What changes under running engines: the API key, and LoRA adapters."""

import asyncio
import json
import time

import aiohttp
import pytest

from e2e.harness import faults as inject
from e2e.harness.load import running
from e2e.harness.objects import simulating
from e2e.scenarios.steps import balancers, identities, pod_url, serving, stalled

KEYED = {"apiKeySecretRef": {"name": "keys", "key": "api"}}


async def ask(url, key="", model="sim", tokens=2):
    body, headers = {"model": model, "prompt": "Hi", "max_tokens": tokens}, {}
    headers["Authorization"] = f"Bearer {key}"
    async with aiohttp.request("POST", f"{url}/v1/completions", json=body, headers=headers) as r:
        return r.status


async def store_key(space, key):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}}
    await space.apply(secret | {"stringData": {"api": key}})


async def until_all(urls, status, *arguments, seconds=30):
    async with asyncio.timeout(seconds):
        while {await ask(url, *arguments) for url in urls} != {status}:
            await asyncio.sleep(0.5)


@pytest.mark.parametrize("front", [{}, {"balancer": {}}], ids=["service", "balancer"])
async def test_rotating_the_key_loses_nothing_and_restarts_nothing(space, front, figure):
    def everywhere():
        return [url, *(pod_url(space, pod) for pod in (*space.pods("llm"), *balancers(space)))]

    async def old_client():
        while not stop.is_set():
            statuses.append(await ask(url, "old", tokens=40))

    await store_key(space, "old")
    url = await serving(space, engine=KEYED | simulating(load_seconds=5), **front)
    [first], before = space.pods("llm"), identities(space)
    stop, statuses = asyncio.Event(), []
    async with running([old_client(), old_client()], stop):
        await store_key(space, "new")
        await space.scale("llm", 2)
        await space.settled("llm", 2)
        for key, status in (("old", 200), ("new", 200), ("wrong", 401)):
            assert {await ask(each, key) for each in everywhere()} == {status}
    assert (set(statuses), before.items() <= identities(space).items()) == ({200}, True)

    # With no new pod to notice it, the kubelet's own round brings it.
    await store_key(space, "newer")
    began = time.monotonic()
    await until_all(everywhere(), 200, "newer", seconds=120)
    figure("seconds until a new key works everywhere", time.monotonic() - began)
    assert "newer" not in json.dumps([space.deployments, space.all_pods])
    for container in ("sidecar", "engine"):
        await inject.kill_container(space.all_pods[first], container)
        await space.until(lambda: space.condition("llm", "Ready")["status"] == "False")
        await space.settled("llm", 2)
        await until_all(everywhere(), 200, "old")
    await space.change("llm", apiKeyOverlapSeconds=0)
    for key, status in (("old", 401), ("new", 401), ("newer", 200)):
        await until_all(everywhere(), status, key)


async def test_the_old_key_wakes_a_model_that_slept_through_the_rotation(space):
    await store_key(space, "old")
    policy = {"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 3}
    await space.deploy("llm", engine=KEYED, autoscaling=policy)
    await space.settled("llm", 0)
    url = await space.url("llm")
    await store_key(space, "new")
    assert [await ask(url, key) for key in ("old", "new", "wrong")] == [200, 200, 401]


def adapters(**sources):
    return {"adapters": [{"name": name, "source": source} for name, source in sources.items()]}


async def test_adapters_come_and_go_with_no_restart(space):
    async def on_each(model):
        return {await ask(pod_url(space, pod), "", model) for pod in space.pods("llm")}

    url = await serving(space, 2, lora=adapters(a="a-v1"), engine=simulating(load_seconds=5))
    before = identities(space)
    assert (await on_each("a"), await on_each("b")) == ({200}, {404})
    async with aiohttp.request("POST", f"{url}/v1/unload_lora_adapter", json={}) as reply:
        assert "llmscaler does not pass this path" in await reply.text()

    await space.change("llm", lora=adapters(a="a-v1", bad="missing", b="b-v1"))
    message = await stalled(space, "AdapterFailed")
    assert ("without bad" in message, "No adapter found for missing" in message) == (True, True)
    await space.scale("llm", 3)
    await space.until(lambda: space.deployments["llm"]["status"]["readyReplicas"] == 3)
    assert await on_each("a") == await on_each("b") == {200}

    first = min(before)
    long = asyncio.create_task(ask(pod_url(space, first), "", "a", tokens=200))
    await asyncio.sleep(1)
    await space.change("llm", lora=adapters(b="b-v2"))
    await space.settled("llm", 3)
    assert (long.done() and long.result(), await on_each("a"), await on_each("b")) == (
        *(200, {404}, {200}),
    )
    assert before.items() <= identities(space).items()

    await inject.kill_container(space.all_pods[first], "engine")
    await space.until(lambda: space.condition("llm", "Ready")["status"] == "False")
    await space.settled("llm", 3)
    assert await on_each("b") == {200}
