"""What may befall the control plane at no cost to a client. Each returns once it is over."""

import asyncio
import json
import random

from e2e.harness import faults, operator
from e2e.harness.kubectl import Json, kubectl
from e2e.harness.namespace import Namespace
from e2e.scenarios.steps import is_ready

# With no GPU its pods have no finalizer, so one can vanish while no operator is looking.
ON_CPU = "on-cpu"


async def kill_the_leader(space: Namespace, dice: random.Random) -> None:
    lease = json.loads(await kubectl(*operator.SCOPE, "get", "lease", "llmscaler", "--output=json"))
    holder = lease["spec"].get("holderIdentity") or ""
    await _kill([pod for pod in await _operators() if holder.startswith(pod["metadata"]["name"])])


async def kill_every_operator(space: Namespace, dice: random.Random) -> None:
    await _kill(await _operators())


async def restart_the_api_server(space: Namespace, dice: random.Random) -> None:
    await faults.restart_api_server(dice.uniform(0, 8))


async def cut_the_watches(space: Namespace, dice: random.Random) -> None:
    """For less than a term of the Lease, so that the same leader goes on."""
    async with faults.cut_off_from_the_api_server(await _operators()):
        await asyncio.sleep(dice.uniform(1, 6))


async def delete_a_pod_unseen(space: Namespace, dice: random.Random) -> None:
    """The restart makes the API server forget the event, so no resumed watch can bring it."""
    await space.settled(ON_CPU, 2)
    victim = dice.choice(sorted(space.pods(ON_CPU)))
    async with faults.cut_off_from_the_api_server(await _operators()):
        await space.kubectl("delete", "pod", victim, "--timeout=100s")
        await faults.restart_api_server(0)
    await space.until(lambda: victim not in space.all_pods and len(space.pods(ON_CPU)) == 2)


async def stop_the_node_agents(space: Namespace, dice: random.Random) -> None:
    async def select(node: str | None) -> None:
        patch = json.dumps({"spec": {"template": {"spec": {"nodeSelector": {"soak": node}}}}})
        await kubectl(*operator.SCOPE, "patch", "daemonset", "llmscaler-node-agent", "-p", patch)

    await select("nowhere")
    try:
        await asyncio.sleep(dice.uniform(10, 25))
    finally:
        await select(None)


ALL = (
    kill_the_leader,
    restart_the_api_server,
    stop_the_node_agents,
    cut_the_watches,
    kill_every_operator,
    delete_a_pod_unseen,
)


async def _operators() -> list[Json]:
    async with asyncio.timeout(120):
        while len(pods := list(filter(is_ready, await operator.pods()))) < 2:
            await asyncio.sleep(1)
    return pods


async def _kill(pods: list[Json]) -> None:
    for pod in pods:
        await faults.kill_container(pod, "operator")
    # Or the kubelet's back-off would keep the operator away for minutes, a few kills on.
    for pod in pods:
        await kubectl(*operator.SCOPE, "delete", "pod", pod["metadata"]["name"], "--wait=false")
