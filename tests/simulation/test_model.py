"""What is still modelled of the sidecar behaves as the real code does."""

import asyncio
from itertools import groupby
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from llmscaler.api.sidecar import Placement
from llmscaler.engines.base import EngineError, Gauges, ResizeCapabilities, ResizeRefusedError
from llmscaler.sidecar.health import watchdog
from llmscaler.sidecar.proxy.queue import RequestQueue
from llmscaler.sidecar.proxy.tracker import RequestTracker
from llmscaler.sidecar.resize import quiesce, resizer
from llmscaler.sidecar.resize.checkpoint import CheckpointFile
from tests.simulation import process, sidecars
from tests.simulation.clock import NEVER, Clock
from tests.simulation.history import History
from tests.simulation.run import Play

TICK = 0.25
REQUEST_SECONDS = 5
# From three ranks: the sizes that are asked for, by the second, and how the call goes wrong.
RESIZES = {
    "growth": ({0: 4}, None),
    "shrink": ({0: 2}, None),
    "taken back": ({0: 2, 2: 3}, None),
    "refused until the size changes": ({0: 4, 10: 3}, "refused"),
    "failed": ({0: 4, 30: 2}, "failed"),
    "wedged": ({0: 2}, "wedged"),
}


class Pair:
    """A modelled leader with one request open, and no operator, beside a piece of the real one."""

    def __init__(self, play):
        self.cluster = play.cluster
        self.model = next(pod.sidecar for pod in self.cluster.pods.values())
        self.traffic = RequestTracker()

    async def watch(self, real, seconds, each_tick):
        """What `each_tick` returns, for the model and for the real code."""
        clock, ticks = self.cluster.clock, []
        task = asyncio.create_task(real.run())
        for tick in range(int(seconds / TICK)):
            await clock.settle()
            ticks.append(each_tick(tick * TICK))
            clock.seconds += TICK
            self.cluster.step()
        task.cancel()
        await clock.settle()
        return zip(*ticks, strict=True)


@pytest.fixture
def pair(monkeypatch):
    clock = Clock()
    for module in (resizer, quiesce):
        monkeypatch.setattr(module, "time", clock)
    play = Play(History(replicas=3, shape=(2, 4, 4), clients=1), clock)
    with process.confined_to(play.cluster), sidecars.confined_to(play.cluster):
        # The hooks are stepped by hand, but these pieces run as tasks.
        monkeypatch.setattr("llmscaler.common.tasks.asyncio", asyncio)
        clock.run_until_complete(play.through())
        play.cluster.clients.count = 0
        yield Pair(play)
        monkeypatch.undo()
    clock.close()


class Backend:
    """The engine, its health and Ray, for the real Resizer."""

    serving = True

    def __init__(self, fault):
        self._fault = fault
        self._place(3)

    async def read(self, **_):
        pass

    async def resize_capabilities(self, *_):
        return ResizeCapabilities(serves_while_preparing=True)

    async def resize(self, _, ranks):
        if self._fault == "refused":
            raise ResizeRefusedError("no")
        await asyncio.sleep(3)
        if self._fault:
            raise EngineError("it broke")
        self._place(ranks)

    async def check(self):
        await asyncio.sleep(1)
        if self._fault == "wedged":
            raise EngineError("no answer")

    def _place(self, ranks):
        self.latest = Placement(rank_ips=["ip"] * ranks, node_ips=["ip"], gpus=4)


@pytest.mark.parametrize("case", RESIZES)
def test_a_resize_goes_through_the_same_states(pair, case, tmp_path):
    sizes, pair.cluster.resize_fault = RESIZES[case]
    model, backend = pair.model, Backend(pair.cluster.resize_fault)
    queue, checkpoints = RequestQueue("engine", 60), CheckpointFile(tmp_path / "resize.json")
    real = resizer.Resizer(
        *(model.config, backend, Mock(headers={}), backend, checkpoints, backend),
        *(Mock(), pair.traffic, queue, model.intent.ranks),
    )
    model.requests[0].ends = model.now + REQUEST_SECONDS
    pair.traffic.bodies.add("request")

    def each_tick(seconds):
        if seconds in sizes:
            model.obey(model.intent.model_copy(update={"ranks": sizes[seconds]}))
            real.target = sizes[seconds]
        if seconds == REQUEST_SECONDS:
            pair.traffic.bodies.clear()
        return _gist(model, model.holds_requests), _gist(real, not queue.is_open)

    modelled, actual = pair.cluster.clock.run_until_complete(pair.watch(real, 40, each_tick))
    assert len(set(actual)) > 1
    assert [state for state, _ in groupby(modelled)] == [state for state, _ in groupby(actual)]


def _gist(side, holds_requests):
    state = side.resize
    return state and (state.target, state.phase, state.still_serves), holds_requests


def test_a_busy_engine_that_freezes_is_given_up_at_the_same_times(pair):
    model, limit = pair.model, pair.model.config.health.unresponsive_seconds
    health = SimpleNamespace(first_probe_seconds=0, check=lambda: asyncio.sleep(NEVER))
    gauges = SimpleNamespace(latest=Gauges(tokens=1))
    real = watchdog.Watchdog(health, gauges, pair.traffic, lambda: False, True, limit)
    pair.traffic.bodies.add(Mock(size=0))
    model.engine.frozen_at = model.now

    def each_tick(_):
        return [(bool(each.stalled_since), each.unresponsive, each.dead) for each in (model, real)]

    modelled, actual = pair.cluster.clock.run_until_complete(pair.watch(real, limit + 5, each_tick))
    assert actual[-1] == (True, True, True)
    assert modelled == actual
