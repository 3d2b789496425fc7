"""One step in the load, read through one metric by the built-in autoscaler and by stock HPAs."""

import asyncio
import time
from statistics import fmean

from e2e.bench.clients import closed_loop
from e2e.bench.contenders import OURS, Ours, Plain, arena, eager_hpa
from e2e.bench.results import Figures
from e2e.harness.kubectl import watch
from e2e.harness.namespace import Namespace

SECONDS = "seconds to the full size in spec.replicas"
FULL_SIZE, PER_RANK = 4, 8
STEADY_CLIENTS, STEP_CLIENTS = 4, 26
# How soon an HPA acts depends on where in its period the step falls, so several are spread over it.
HPA_SYNC_SECONDS, HPAS = 5, 5


async def measure() -> Figures:
    policy = {"maxReplicas": FULL_SIZE, "targetConcurrency": PER_RANK}
    async with arena() as space:
        starting = Ours(space, "ours", {"autoscaling": policy}).start(1)
        url, _ = await asyncio.gather(starting, _spread_hpas(space))
        async with (
            closed_loop(url, STEADY_CLIENTS, (20, 30, 50), keep_alive=True),
            asyncio.TaskGroup() as group,
        ):
            ours = group.create_task(_grown(space, "llmscaler.dev/v1alpha1", "llmdeployments", 1))
            theirs = group.create_task(_grown(space, "apps/v1", "deployments", HPAS))
            await asyncio.sleep(HPA_SYNC_SECONDS)
            began = time.monotonic()
            async with closed_loop(url, STEP_CLIENTS, (60,), keep_alive=True):
                await asyncio.wait([ours, theirs])
    return {OURS: {SECONDS: ours.result() - began}, "HPA": {SECONDS: theirs.result() - began}}


async def _spread_hpas(space: Namespace) -> None:
    async def add(number: int) -> None:
        await asyncio.sleep(number * HPA_SYNC_SECONDS / HPAS)
        name = f"sized-{number}"
        target = Plain(space, name).manifest(1)
        # Only its size matters. Pods that started would slow the later HPAs.
        target["spec"]["template"]["spec"]["schedulingGates"] = [{"name": "llmscaler.dev/never"}]
        await space.apply(target, eager_hpa(name, "ours", FULL_SIZE, PER_RANK, window=300))

    await asyncio.gather(*map(add, range(HPAS)))


async def _grown(space: Namespace, group: str, plural: str, expected: int) -> float:
    """The mean of the moments at which the objects reached the full size."""
    moments: dict[str, float] = {}
    async with asyncio.timeout(60):
        async for change in watch(f"/apis/{group}/namespaces/{space.name}/{plural}"):
            if change["object"]["spec"]["replicas"] == FULL_SIZE:
                moments.setdefault(change["object"]["metadata"]["name"], time.monotonic())
            if len(moments) == expected:
                break
    return fmean(moments.values())
