"""The installed chart, as an administrator handles it."""

import asyncio
import json
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from e2e.cluster.cache import KUBECONFIG, PROJECT
from e2e.harness.kubectl import Json, kubectl, tool

SCOPE = ("--namespace", "llmscaler")
OPERATOR = "app.kubernetes.io/component=operator"
NODE_AGENT = "app.kubernetes.io/component=node-agent"
CHART = str(PROJECT / "charts/llmscaler")
PKI = KUBECONFIG.parent / "pki"
_HELM_OPTIONS = (*SCOPE, "--wait", "--force-conflicts")


async def pods(selector: str = OPERATOR) -> list[Json]:
    listed = await kubectl(*SCOPE, "get", "pods", "--selector", selector, "--output=json")
    items: list[Json] = json.loads(listed)["items"]
    return items


@asynccontextmanager
async def down() -> AsyncIterator[None]:
    replicas = len(await pods())
    await kubectl(*SCOPE, "scale", "deployment/llmscaler", "--replicas=0")
    try:
        while await pods():
            await asyncio.sleep(0.3)
        yield
    finally:
        await kubectl(*SCOPE, "scale", "deployment/llmscaler", f"--replicas={replicas}")
        await kubectl(*SCOPE, "rollout", "status", "deployment/llmscaler", "--timeout=120s")


async def upgrade(*values: str, chart: str = CHART) -> None:
    settings = ("--reset-then-reuse-values", *(f"--set-string={value}" for value in values))
    await tool("helm", "upgrade", "llmscaler", chart, *settings, *_HELM_OPTIONS)


@asynccontextmanager
async def upgraded(*values: str) -> AsyncIterator[None]:
    """The chart with other values, for the length of the block."""
    await upgrade(*values)
    try:
        yield
    finally:
        await tool("helm", "rollback", "llmscaler", *_HELM_OPTIONS)


async def only_runs(image: str) -> None:
    """Helm does not wait for the replicas that an upgrade replaces to end."""
    async with asyncio.timeout(120):
        while {pod["spec"]["containers"][0]["image"] for pod in await pods()} != {image}:
            await asyncio.sleep(0.3)


async def metrics() -> str:
    ip = (await pods())[0]["status"]["podIP"]
    async with aiohttp.request("GET", f"http://{ip}:8080/metrics") as reply:
        return await reply.text()


def client_tls(certificate: str | None) -> ssl.SSLContext:
    """Presents one of a native cluster's own client certificates, or none."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate:
        stem = PKI / certificate
        context.load_cert_chain(stem.with_suffix(".crt"), stem.with_suffix(".key"))
    return context
