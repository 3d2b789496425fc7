"""What the operator is told of the load, and when."""

import asyncio
import json

import pytest

from llmscaler.api import sidecar as wire
from llmscaler.sidecar import control


async def test_a_surge_does_not_wait_for_the_next_report(sidecar, monkeypatch):
    monkeypatch.setattr(control, "LOAD_REPORT_SECONDS", 3600)
    monkeypatch.setattr(wire, "HEARTBEAT_SECONDS", 3600)
    async with await sidecar.watch() as reports, asyncio.timeout(20):
        streams = [await sidecar.open_stream() for _ in range(control.SURGE_REQUESTS)]
        told = json.loads(await reports.content.readline())
    assert told["load"]["inFlight"] == len(streams)
    sidecar.engine.finish.set()
    await asyncio.gather(*(each.read() for each in streams))


@pytest.mark.parametrize(
    ("told", "now", "seconds"),
    [(0, 0, 2), (0, 1, 0.5), (1, 0, 0.5), (32, 39, 2), (32, 31, 0.5), (4, 5, 0.5), (32, 40, 0)],
)
def test_only_a_slight_rise_waits_for_the_heartbeat(told, now, seconds):
    state, sent = (wire.SidecarState(load=wire.Load(in_flight=each)) for each in (now, told))
    assert control.report_interval(state, sent) == seconds
