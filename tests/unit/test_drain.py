"""When a drain ends, on a clock that the test moves."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from llmscaler.api.spec import Drain as DrainSpec
from llmscaler.sidecar.proxy import tracker
from llmscaler.sidecar.roles import serving


@pytest.mark.parametrize(
    ("reply_seconds", "stays_connected", "min_seconds", "ends"),
    [(10, False, 0, 10.5), (10, True, 0, 12), (1, False, 0, 2), (10, False, 5, 15)],
)
def test_the_quiet_time(monkeypatch, reply_seconds, stays_connected, min_seconds, ends):
    now = 0
    for module in (serving, tracker):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now))
    counts = tracker.RequestTracker()
    draining = serving.Drain(DrainSpec(min_seconds=min_seconds), counts)
    draining.set(draining=True)
    with counts.connected(object()) if stays_connected else nullcontext():
        with counts.serving():
            now = reply_seconds
        now = ends - 0.1
        assert not draining.is_quiet
        now = ends
        assert draining.is_quiet
