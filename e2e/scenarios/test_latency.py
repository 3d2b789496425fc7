"""A latency target sizes a deployment by the work that arrives, and a schedule by the clock."""

import asyncio
import json
import random
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest

from e2e.harness import faults as inject
from e2e.harness import operator
from e2e.harness.load import complete_once
from e2e.harness.objects import ELASTIC, hpa, simulating
from e2e.scenarios.steps import CHANGED, PodCounts, faults, serving

# With replies of 100 tokens, a rank serves 1.6 requests a second.
EIGHT_SLOTS = {"args": ["--max-num-seqs=8"]}
LATENCY = {"firstTokenSeconds": 2, "perTokenSeconds": 0.1}
MAX_REQUESTS = 1500


@asynccontextmanager
async def arriving(url, rate, tokens=100):
    requests = []

    async def send():
        dice = random.Random(0)
        while len(requests) < MAX_REQUESTS:
            requests.append(asyncio.create_task(complete_once(url, tokens)))
            await asyncio.sleep(dice.expovariate(rate))

    sender = asyncio.create_task(send())
    try:
        yield
    finally:
        sender.cancel()
    assert await faults(requests) == []


def latency_of(space):
    return space.deployments["llm"]["status"].get("autoscaling", {}).get("latency", {})


@pytest.mark.parametrize("balancer", [{}, None], ids=["balancer", "Service"])
async def test_two_pods_worth_of_traffic_with_a_slow_start_peaks_at_four(space, figure, balancer):
    engine = EIGHT_SLOTS | simulating(load_seconds=45)
    policy = {"maxReplicas": 10, "latency": LATENCY}
    url = await serving(space, engine=engine, autoscaling=policy, balancer=balancer)
    counts = PodCounts(space)
    async with arriving(url, 3.2):
        await asyncio.sleep(130)
        status = latency_of(space)
    figure("most pods", counts.most_pods)
    assert 3 <= counts.most_pods <= 4, space.events("ScaledUp")
    assert status["costs"]["batch"] == pytest.approx(8, abs=1)
    assert status["costs"]["stepSeconds"] == pytest.approx(0.05, rel=0.3)
    assert "a replica can serve" in status["message"]
    assert 45 <= space.deployments["llm"]["status"]["startSeconds"] < 90


async def test_an_elastic_engine_grows_by_it_sleeps_and_wakes(space):
    policy = {"minReplicas": 0, "maxReplicas": 4, "idleSeconds": 15, "stabilizationSeconds": 10}
    spec = {"engine": EIGHT_SLOTS, "elastic": ELASTIC, "autoscaling": policy | {"latency": LATENCY}}
    url = await serving(space, 2, **spec)
    async with arriving(url, 4.5):
        await space.until(lambda: space.deployments["llm"]["status"]["readyReplicas"] > 2)
    assert any("a replica can serve" in each for each in space.events("ScaledUp"))
    await space.until(lambda: space.condition("llm", "Ready").get("reason") == "Sleeping")
    assert (await complete_once(url, 5)).fault is None


async def test_a_target_that_no_size_meets_is_reported(space):
    policy = {"maxReplicas": 6, "latency": {"firstTokenSeconds": 2, "perTokenSeconds": 0.01}}
    async with arriving(await serving(space, autoscaling=policy), 2):
        await space.until(lambda: space.condition("llm", "Autoscaling").get("status") == "False")
        await asyncio.sleep(15)
    condition = space.condition("llm", "Autoscaling")
    assert (condition["reason"], space.size("llm")) == ("TargetUnreachable", 1)
    assert "idle engine" in condition["message"]


async def test_an_hpa_gets_the_same_signal(space):
    url = await serving(
        space, engine=EIGHT_SLOTS, autoscaling={"maxReplicas": 1, "latency": LATENCY}
    )
    scaler = hpa("llm", 1, 8, per_rank=1)
    scaler["spec"]["metrics"][0]["object"]["metric"]["name"] = "llmscaler_replicas_needed"
    await space.apply(scaler)
    async with arriving(url, 3.2):
        await space.until(lambda: 3 <= space.size("llm") <= latency_of(space)["replicasNeeded"])
    assert space.condition("llm", "Autoscaling")["reason"] == "HPAInCharge"


@pytest.mark.alone
async def test_what_is_learned_outlives_the_operator_and_follows_the_engine(space):
    def step():
        return latency_of(space).get("costs", {}).get("stepSeconds", 0)

    url = await serving(space, autoscaling={"maxReplicas": 1, "latency": {"firstTokenSeconds": 2}})
    async with arriving(url, 5, tokens=20):
        await space.until(step)
    learned = latency_of(space)["costs"]
    async with operator.down():
        pass
    await space.change("llm", engine=CHANGED | simulating(step_seconds=0.15))
    await space.settled("llm", 1)
    assert latency_of(space)["costs"] == learned
    async with arriving(url, 5, tokens=20):
        await space.until(lambda: step() > 2 * learned["stepSeconds"], seconds=180)


async def test_a_schedules_pods_serve_when_it_starts(space):
    await serving(space, engine=simulating(load_seconds=20), autoscaling={"maxReplicas": 4})
    start = (datetime.now(UTC) + timedelta(seconds=150)).replace(second=0, microsecond=0)
    local, end = (f"{start + timedelta(hours=hours):%H:%M}" for hours in (9, 10))
    schedule = {"minReplicas": 3, "start": local, "end": end, "timeZone": "Asia/Tokyo"}
    await space.change("llm", autoscaling={"schedules": [schedule]})
    await asyncio.sleep(2)
    assert space.size("llm") == 1
    await space.settled("llm", 3, (start - datetime.now(UTC)).total_seconds())


async def test_caches_outlive_a_restart_of_the_engine(space):
    await serving(space)
    [(name, pod)] = space.pods("llm").items()
    script = (
        "from pathlib import Path\n"
        "all = b'\\0'.join(p.read_bytes() for p in Path('/proc').glob('[0-9]*/environ'))\n"
        "root = Path(all.split(b'VLLM_CACHE_ROOT=')[1].partition(b'\\0')[0].decode())\n"
        "print(str(root.exists()).lower()); root.mkdir(exist_ok=True)"
    )
    assert json.loads(await space.kubectl("exec", name, "--", "python3", "-c", script)) is False
    await inject.kill_container(pod, "engine")
    await space.until(lambda: space.condition("llm", "Ready")["status"] == "False")
    await space.settled("llm", 1)
    assert json.loads(await space.kubectl("exec", name, "--", "python3", "-c", script)) is True
