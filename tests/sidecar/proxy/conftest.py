import logging

import pytest
import uvloop

from tests.sidecar.proxy.wire import Wire


def pytest_asyncio_loop_factories():
    """The sidecar's own loop, whose transports differ from asyncio's in many small ways."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def unstarted(caplog):
    async with Wire() as wire:
        yield wire
    crashes = [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]
    assert not crashes


@pytest.fixture
async def wire(unstarted):
    return await unstarted.start()
