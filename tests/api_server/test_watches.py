"""kopf, behind a proxy that answers as an API server does while it starts."""

import asyncio
import json
import ssl
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web

from llmscaler.common.http_server import listening
from llmscaler.common.tasks import in_background, until
from llmscaler.controller.cluster import cache as cache_module
from llmscaler.controller.cluster import watches
from llmscaler.controller.cluster.cache import Cache
from llmscaler.kube.client import Kube
from llmscaler.kube.kubeconfig import Access
from tests.prometheus import free_address


class Proxy:
    def __init__(self, session):
        self.fault, self.faults_served, self.watched = None, 0, 0
        self._session, self._streams = session, set()

    def fail_with(self, fault):
        self.fault, self.faults_served = fault, 0
        for transport in self._streams:
            transport.abort()

    async def relay(self, request):
        if self.fault and request.path.startswith(self.fault[0]):
            self.faults_served += 1
            _, status, code = self.fault
            failure = {"kind": "Status", "status": "Failure", "code": code, "message": "not now"}
            body = {"type": "ERROR", "object": failure} if status == 200 else failure
            return web.json_response(text=json.dumps(body) + "\n", status=status)
        self._streams.add(request.transport)
        self.watched += "watch" in request.query
        async with self._session.get(request.path_qs) as answer:
            reply = web.StreamResponse(status=answer.status)
            reply.content_type = "application/json"
            with suppress(ConnectionError):
                await reply.prepare(request)
                async for data in answer.content.iter_any():
                    await reply.write(data)
            return reply


@pytest.fixture
async def proxy(kube, tmp_path):
    access, app, address = await kube.credentials(), web.Application(), free_address()
    trust = ssl.create_default_context(cafile=access["ca_path"])
    trust.load_cert_chain(access["certificate_path"], access["private_key_path"])
    config = {
        "current-context": "proxy",
        "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "any"}}],
        "clusters": [{"name": "proxy", "cluster": {"server": f"http://{address}"}}],
        "users": [{"name": "any", "user": {"token": "any"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    async with (
        aiohttp.ClientSession(
            access["server"], connector=aiohttp.TCPConnector(ssl=trust)
        ) as session,
        Kube.connect(Access(str(tmp_path / "kubeconfig"))) as client,
    ):
        proxy = Proxy(session)
        proxy.client = client
        app.router.add_get("/{path:.*}", proxy.relay)
        async with listening(app, int(address.split(":")[1]), "127.0.0.1"):
            yield proxy


@pytest.mark.parametrize(
    "fault",
    [
        ("/", 401, 401),
        ("/", 503, 503),
        ("/apis/llmscaler.dev", 200, 504),
        ("/apis/llmscaler.dev", 404, 404),
    ],
    ids=["not yet authenticating", "not ready", "an error in a stream", "no CRD yet"],
)
async def test_the_watches_come_back(api, proxy, monkeypatch, fault):
    monkeypatch.setattr(cache_module, "RELIST_SECONDS", 3600)
    monkeypatch.setattr(watches, "RETRY_SECONDS", 0.05)
    cache, tasks_before = Cache("llmscaler"), asyncio.all_tasks()
    async with in_background(watches.run_watches(proxy.client, cache, lambda: None)):
        assert await until(lambda: proxy.watched >= len(cache.stores), 20)
        proxy.fail_with(fault)
        twice_each = 2 * (len(cache.stores) if fault[0] == "/" else 1)
        assert await until(lambda: proxy.faults_served >= twice_each, 20)
        proxy.fault = None
        await asyncio.to_thread(api.deploy)
        assert await until(lambda: cache.deployments.get((api.namespace, "llm")), 20)
    assert [
        each for each in asyncio.all_tasks() - tasks_before if "watcher" in each.get_name()
    ] == []
