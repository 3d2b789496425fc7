"""Breaks parts of the native test cluster from outside, as no API can."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from e2e.cluster.native.node import all_nodes
from e2e.harness.kubectl import Json, tool


async def kill_container(pod: Json, name: str) -> None:
    """From inside, a container's first process cannot be killed."""
    status = pod["status"]
    containers = status.get("initContainerStatuses", []) + status["containerStatuses"]
    [identifier] = (each["containerID"] for each in containers if each["name"] == name)
    [node] = (each for each in all_nodes() if each.name == pod["spec"]["nodeName"])
    ctr = ("ctr", f"--address={node.containerd_socket}", "--namespace=k8s.io")
    await tool(*ctr, "tasks", "kill", "--signal=KILL", identifier.partition("://")[2])


@asynccontextmanager
async def node_lost(name: str) -> AsyncIterator[None]:
    """Pulls its cable. The first node has none: it shares the control plane's network."""
    await tool("ip", "link", "set", name, "down")
    try:
        yield
    finally:
        await tool("ip", "link", "set", name, "up")
        async with asyncio.timeout(120):
            query = ("get", "node", name, "--output=jsonpath={.spec.taints}")
            while "node.kubernetes.io" in await tool("kubectl", *query):
                await asyncio.sleep(0.5)
