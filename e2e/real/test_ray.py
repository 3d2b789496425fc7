"""Real Ray under an elastic LLMDeployment, whose ranks are placed as vLLM places them.

The engine is Dynamo's frontend and mocker. The GPUs exist only in Ray's books.
"""

import asyncio
import json
import re
import time
from contextlib import asynccontextmanager

import httpx
import pytest

from e2e.harness.kubectl import KubectlError
from e2e.harness.namespace import identity
from e2e.real.build import DYNAMO_WORKER, MODEL_PATH, build_dynamo_image
from e2e.real.clients import Clients
from llmscaler.api import names
from llmscaler.engines.base import POD_IP, EngineError
from llmscaler.engines.runtimes.ray import Ray, join_command

pytestmark = [pytest.mark.timeout(1200), pytest.mark.needs.with_args(build_dynamo_image)]

NAME = "moe"
START_SECONDS = 400


async def test_an_engine_grows_and_shrinks_on_real_ray(space, image, capsys):
    await space.deploy(
        NAME,
        model=MODEL_PATH,
        replicas=2,
        engine={"type": "dynamo", "image": image, "command": DYNAMO_WORKER},
        elastic={"minRanksPerEngine": 2, "maxRanksPerEngine": 4},
    )
    await space.until(lambda: is_ready(space), "Ray and the engine to start", START_SECONDS)
    [leader], [follower] = with_role(space, "leader"), with_role(space, "follower")
    before = identity(space.all_pods[leader])
    async with dashboard_of(space, leader) as dashboard:
        await check_ranks(space, leader, dashboard, 2)
        await check_strangers_are_refused(space, leader, follower, dashboard)
        async with Clients.of(await space.url(NAME), lists_tokens=False) as clients:
            for stream in (True, False) * 2:
                clients.add(stream=stream)
            # The second growth uses the name of a group that has been removed.
            for size in (3, 2, 3):
                await space.scale(NAME, size)
                await space.settled(NAME, size)
                await check_ranks(space, leader, dashboard, size)
            since = time.monotonic()
            await space.until(lambda: clients.both_kinds_served(since), "replies at the last size")

    with capsys.disabled():
        print(f"\nRay, 2 → 3 → 2 → 3: {len(clients.requests)} sent, {len(clients.lost())} lost")
    assert clients.lost() == []
    assert identity(space.all_pods[leader]) == before


async def check_ranks(space, leader, dashboard, size):
    truth = json.loads(await space.kubectl("exec", leader, "--", "cat", "/tmp/ranks.json"))
    pod_ips = sorted(pod["status"]["podIP"] for pod in space.pods(NAME).values())
    assert sorted(truth) == pod_ips
    placement = await Ray().read_placement(dashboard, lingering=True)
    assert (placement.rank_ips, placement.lingering_ips) == (truth, [])
    # A node that has left must not count as room to grow.
    assert (placement.node_ips, placement.gpus) == (pod_ips, size)


async def check_strangers_are_refused(space, leader, follower, dashboard):
    leader_ip, follower_ip = (space.all_pods[pod]["status"]["podIP"] for pod in (leader, follower))
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection(leader_ip, names.RAY_DASHBOARD_PORT)

    async with client_with("wrong", dashboard.base_url) as stranger:
        with pytest.raises(EngineError, match="403"):
            await Ray().read_placement(stranger)

    join = [word.replace(POD_IP, follower_ip) for word in join_command(leader_ip, 1)]
    with pytest.raises(KubectlError, match=r"(?i)token"):
        await space.kubectl("exec", follower, "--", "env", f"{Ray.token_env}=wrong", *join)
    assert (await Ray().read_placement(dashboard)).gpus == 2


def is_ready(space):
    return space.condition(NAME, "Ready").get("status") == "True"


def with_role(space, role):
    pods = space.pods(NAME).items()
    return [name for name, pod in pods if pod["metadata"]["labels"][names.ROLE_LABEL] == role]


def client_with(token, url):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.AsyncClient(base_url=url, headers=headers, timeout=60, trust_env=False)


@asynccontextmanager
async def dashboard_of(space, leader):
    token = await space.kubectl("exec", leader, "--", "printenv", Ray.token_env)
    forward = await asyncio.create_subprocess_exec(
        *("kubectl", "--namespace", space.name, "port-forward", "--address=127.0.0.1", leader),
        f":{names.RAY_DASHBOARD_PORT}",
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        address = re.search(r"127\.0\.0\.1:\d+", (await forward.stdout.readline()).decode())[0]
        async with client_with(token.strip(), f"http://{address}") as client:
            yield client
    finally:
        forward.kill()
        await forward.wait()
