import asyncio
from contextlib import AsyncExitStack
from functools import partial

import httpx
import pytest

from llmscaler.common.http_client import PlainTransport
from llmscaler.controller.sources import routers
from tests.routers.rig import AscendProxy, Cluster, Member, Planner


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def client(stack):
    return await stack.enter_async_context(httpx.AsyncClient(transport=PlainTransport()))


@pytest.fixture
def cluster():
    return Cluster()


class Tasks(list):
    """A TaskGroup belongs to one task, and a fixture's set-up and teardown run in two."""

    def create_task(self, job):
        self.append(asyncio.create_task(job))
        return self[-1]

    async def end(self):
        for task in self:
            task.cancel()
        for outcome in await asyncio.gather(*self, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome


@pytest.fixture
def start_planner(stack, client, cluster, monkeypatch):
    monkeypatch.setattr(routers, "INTERVAL_SECONDS", 0.05)
    stack.push_async_callback((tasks := Tasks()).end)
    return partial(Planner, partial(routers.Routers, cluster, client, tasks))


@pytest.fixture
async def members(stack):
    return [await Member().start(stack) for _ in range(3)]


@pytest.fixture
def start_proxy(stack, client, cluster):
    async def start():
        proxy = AscendProxy(client, await Member().start(stack), await Member().start(stack))
        stack.push_async_callback(proxy.stop)
        await proxy.start()
        cluster.ips.append(proxy.ip)
        return proxy

    return start


@pytest.fixture
async def proxy(start_proxy):
    return await start_proxy()
