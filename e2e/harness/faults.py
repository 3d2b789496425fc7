"""Breaks parts of the native test cluster from outside, as no API can."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest
import yaml

from e2e.cluster.cache import KUBECONFIG
from e2e.cluster.native import backend
from e2e.cluster.native.node import all_nodes
from e2e.cluster.native.packages import CONTAINERD_TOOLS
from e2e.cluster.record import require_cluster
from e2e.harness.kubectl import Json, tool


def _require_native() -> None:
    if require_cluster().backend.name != backend.Native.name:
        pytest.skip("this fault needs the native cluster")


async def kill_container(pod: Json, name: str) -> None:
    """From inside, a container's first process cannot be killed."""
    _require_native()
    status = pod["status"]
    containers = status.get("initContainerStatuses", []) + status["containerStatuses"]
    [identifier] = (each["containerID"] for each in containers if each["name"] == name)
    [node] = (each for each in all_nodes() if each.name == pod["spec"]["nodeName"])
    ctr = (
        str(CONTAINERD_TOOLS / "ctr"),
        f"--address={node.containerd_socket}",
        "--namespace=k8s.io",
    )
    await tool(*ctr, "tasks", "kill", "--signal=KILL", identifier.partition("://")[2])


@asynccontextmanager
async def node_lost(name: str) -> AsyncIterator[None]:
    """Pulls its cable. The first node has none: it shares the control plane's network."""
    _require_native()
    await tool("ip", "link", "set", name, "down")
    try:
        yield
    finally:
        await tool("ip", "link", "set", name, "up")
        async with asyncio.timeout(120):
            query = ("get", "node", name, "--output=jsonpath={.spec.taints}")
            while "node.kubernetes.io" in await tool("kubectl", *query):
                await asyncio.sleep(0.5)


async def restart_api_server(pause_seconds: float) -> None:
    _require_native()
    await asyncio.to_thread(backend.restart_api_server, pause_seconds)


@asynccontextmanager
async def cut_off_from_the_api_server(pods: list[Json]) -> AsyncIterator[None]:
    """Their open connections are reset, and new ones refused."""
    _require_native()
    port = urlsplit(yaml.safe_load(KUBECONFIG.read_text())["clusters"][0]["cluster"]["server"]).port
    sources = ",".join(pod["status"]["podIP"] for pod in pods)
    rule = ("INPUT", "--source", sources, "--protocol", "tcp", "--dport", str(port), "-j", "REJECT")
    await tool("iptables", "--wait", "--insert", *rule, "--reject-with=tcp-reset")
    try:
        yield
    finally:
        await tool("iptables", "--wait", "--delete", *rule, "--reject-with=tcp-reset")
