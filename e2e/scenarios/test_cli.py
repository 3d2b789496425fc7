"""The command line on a cluster with pods that serve, and the move from a plain Deployment."""

import asyncio
import json
import os
import pty
import re
import signal
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import pytest

from e2e.cluster.cache import KUBECONFIG, PROJECT
from e2e.harness import operator
from e2e.harness.kubectl import tool
from e2e.harness.load import load
from e2e.scenarios.steps import is_ready, open_requests, serving

PLUGIN = str(Path(sys.executable).with_name("kubectl-llm"))
ERASE_LINE, SHOW_CURSOR = b"\x1b[2K", b"\x1b[?25h"


async def llm(space, *arguments):
    return await tool(PLUGIN, *arguments, "--namespace", space.name)


async def test_moving_from_a_deployment_as_the_manual_says_loses_nothing(space, figure):
    await space.apply(*plain_deployment("qwen"))
    [old] = await space.until(lambda: [pod for pod in space.all_pods.values() if is_ready(pod)])
    url = await space.url("qwen")
    assert await status_of(f"{url}/load") == 200
    manual = (PROJECT / "docs/migrating.md").read_text()
    [patch] = re.findall(r"--patch '(.*?)'", manual, re.DOTALL)

    async with AsyncExitStack() as old_clients:
        before = await old_clients.enter_async_context(load(url))
        await space.deploy("qwen", service={"enabled": False})
        await llm(space, "scale", "qwen", "1", "--wait", "--timeout=120")
        async with load(url, clients=1, tokens=(1,)) as during:
            await space.kubectl("patch", "service", "qwen", "--type=json", "--patch", patch)
            # Only our proxy hides the engine's other routes.
            async with asyncio.timeout(60):
                while await status_of(f"{url}/load") != 404:
                    await asyncio.sleep(0.05)
        # What the manual warns of: busy keep-alive clients stay where they are.
        answered = len(before.replies)
        await space.until(lambda: len(before.replies) > answered + 12)
        assert list((await space.requests_by_pod("qwen")).values()) == [0]

        async with load(url) as after:
            await old_clients.aclose()
            await space.kubectl("delete", "deployment", "qwen")
            await space.until(lambda: old["metadata"]["name"] not in space.all_pods)
    assert (before.faults, during.faults, after.faults, after.sent > 0) == ([], [], [], True)
    figure("requests during the move", before.sent + during.sent + after.sent)


async def test_scale_and_restart_return_when_done_and_lose_nothing(space):
    async with load(await serving(space)) as tally:
        progress = await llm(space, "scale", "llm", "2", "--wait", "--timeout=120")
        assert "Reconciling (Scaling)" in progress
        assert progress.endswith("2 of 2 ranks serve\n")
        before = set((await space.kubectl("get", "pods", "--output=name")).split())
        await llm(space, "restart", "llm", "--wait", "--timeout=180")
        after = set((await space.kubectl("get", "pods", "--output=name")).split())
    assert (len(before), len(after), before & after) == (2, 2, set())
    assert (tally.faults, tally.sent > 6) == ([], True)


async def test_status_and_explain_follow_a_drain(space):
    await serving(space)
    [pod] = space.pods("llm")
    assert "it is staying" in await llm(space, "explain", pod)
    assert "nvidia.com/gpu, read by the node agent" in await tool(PLUGIN, "doctor")

    requests = await open_requests(space, pod, tokens=2000)
    await space.scale("llm", 0)
    await space.until(lambda: space.deployments["llm"]["status"].get("leaving"))
    # On a busy machine a sidecar may be too slow for one look.
    async with asyncio.timeout(90):
        while not re.search(rf"{pod} +Draining +\S+ +2 ", shown := await llm(space, "status")):
            print(shown)
    answer = json.loads(await llm(space, "explain", pod, "--output=json"))
    assert (answer["phase"], answer["blockedBy"]) == ("Draining", "finishing its requests")
    assert all(answer[field] for field in ("leaving", "deadline", "remedy"))

    for request in requests:
        request.cancel()
    await space.settled("llm", 0)
    assert re.search("GPUs +Released on", await llm(space, "explain", pod))


async def test_a_watch_on_a_terminal_redraws_and_ends_cleanly(space):
    await space.apply_example("elastic")
    await space.settled("elastic", 2)
    screen, terminal = pty.openpty()
    drawn = bytearray()
    loop = asyncio.get_running_loop()
    loop.add_reader(screen, lambda: drawn.extend(os.read(screen, 2**16)))
    command = (PLUGIN, "status", "--watch", "--namespace", space.name)
    variables = {"KUBECONFIG": str(KUBECONFIG), "TERM": "xterm", "COLUMNS": "80"}
    process = await asyncio.create_subprocess_exec(*command, stdout=terminal, env=variables)
    try:
        async with load(await space.url("elastic"), tokens=(10, 30)):
            await space.until(lambda: b"2 of 2 ranks serve" in drawn)
            for size in (3, 2):
                await space.scale("elastic", size)
                await space.settled("elastic", size)
            await space.until(lambda: b"Released" in drawn)
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 130
        await space.until(lambda: SHOW_CURSOR in drawn)
    finally:
        if process.returncode is None:
            process.kill()
        loop.remove_reader(screen)
        os.close(screen)
        os.close(terminal)
    assert ERASE_LINE in drawn


@pytest.mark.alone
async def test_an_operator_outside_the_cluster_scales_without_loss(space):
    images = (
        f"--image={os.environ['LLMSCALER_IMAGE']}",
        f"--engine-image={os.environ['SIM_IMAGE']}",
    )
    async with operator.down():
        command = (PLUGIN, "operator", f"--kubeconfig={KUBECONFIG}", *images)
        process = await asyncio.create_subprocess_exec(*command, env={})
        try:
            async with load(await serving(space, replicas=2)) as tally:
                await llm(space, "scale", "llm", "1", "--wait", "--timeout=120")
        finally:
            process.terminate()
            await process.wait()
    assert (tally.faults, tally.sent > 6, process.returncode) == ([], True, 0)
    assert len(space.events("GPUReleased")) == 1


async def status_of(url):
    async with aiohttp.request("GET", url) as reply:
        return reply.status


def plain_deployment(name):
    labels = {"app": name}
    container = {
        "name": "vllm",
        "image": os.environ["SIM_IMAGE"],
        "command": ["vllm", "serve", "sim", "--host=0.0.0.0", "--port=8080"],
        "resources": {"limits": {"nvidia.com/gpu": 1}},
        "readinessProbe": {"httpGet": {"port": 8080, "path": "/health"}, "periodSeconds": 1},
    }
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    deployment = {"selector": {"matchLabels": labels}, "template": template}
    service = {"selector": labels, "ports": [{"port": 80, "targetPort": 8080}]}
    metadata = {"name": name}
    return [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
    ]
