from contextlib import AsyncExitStack

import aiohttp
import pytest

from llmscaler.sidecar.roles import serving
from tests.sidecar.rig import Sidecar


@pytest.fixture
async def start_sidecar(tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "QUIET_SECONDS", 0.3)
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession(auto_decompress=False))

        async def start(works=True, pod_ip=None, **config):
            sidecar = Sidecar(tmp_path, session, pod_ip)
            sidecar.engine.works = works
            await sidecar.start(stack, **config)
            if works and "leader_ip" not in config:
                await sidecar.reaches(lambda state: state.serving)
            return sidecar

        yield start


@pytest.fixture
async def sidecar(start_sidecar):
    return await start_sidecar()
