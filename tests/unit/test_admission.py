"""Admission before the simulated engine's scheduler, on a virtual clock."""

from collections import deque
from itertools import count
from random import Random

import pytest

from e2e.sim.scheduler import CostedScheduler, Scheduler
from e2e.sim.settings import Settings
from llmscaler.protocol.admission import Admission

# Fits to Llama-3.1-8B on one H100, and Llama-2-70B on four.
SMALL = Settings(step_seconds=0.0065, step_seconds_per_token=2e-5, step_seconds_per_request=3e-4)
LARGE = Settings(step_seconds=0.03, step_seconds_per_token=1e-4, step_seconds_per_request=3.5e-4)
# From a change in the sidecar to the next request's arrival at the engine.
LAG_SECONDS = 0.02
SECONDS = 60


class Overload:
    """Clients always have more. With no admission, the engine has a queue of its own."""

    def __init__(self, load, streamed, admission):
        settings, self.slots, self.prompt, self.output = LOADS[load]
        self.engine = (CostedScheduler if settings.has_costs else Scheduler)(self.slots, settings)
        self.streamed, self.admission, self.dice = streamed, admission, Random(0)
        self.names, self.left, self.tickets, self.on_the_way = count(), {}, {}, deque()
        self.gauges, self.finished, self.waiting = {"waiting": 0, "running": 0}, 0, []
        now = next_step = read_at = 0
        while (now := now + 0.002) < SECONDS:
            self.send(now)
            if now >= next_step:
                self.step(now)
                next_step = now + self.engine.step_seconds
            if admission and now - read_at >= (0.2 if admission.needs_reading(now) else 1):
                admission.note_gauges(self.gauges["waiting"], self.gauges["running"], now, now)
                read_at = now

    def send(self, now):
        admission = self.admission
        while admission.has_room(now) if admission else len(self.left) < 3 * self.slots:
            name = next(self.names)
            self.left[name] = round(self.output * self.dice.uniform(0.51, 1.49))
            self.on_the_way.append((now + LAG_SECONDS, name))
            if admission:
                self.tickets[name] = admission.enter(4 * self.prompt, now)
                self.tickets[name].is_streamed = self.streamed
        while self.on_the_way and self.on_the_way[0][0] <= now:
            name = self.on_the_way.popleft()[1]
            lengths = {"max_tokens": self.left[name], "prompt_tokens": self.prompt}
            self.engine.handle({"add": name, **lengths})

    def step(self, now):
        report, admission = self.engine.step(now), self.admission
        self.gauges = report.get("gauges", self.gauges)
        self.waiting.append(self.gauges["waiting"])
        for name in report["tokens"]:
            self.left[name] -= 1
            if admission and self.streamed:
                admission.note_output(self.tickets[name], now)
            if not self.left[name]:
                self.finished += 1
                del self.left[name]
                if admission:
                    admission.leave(self.tickets.pop(name), now)


LOADS = {
    "chat": (LARGE, 64, 1000, 100),
    "chat, small model": (SMALL, 256, 500, 100),
    "few slots": (LARGE, 4, 100, 20),
    "long prompts": (LARGE, 64, 8000, 4),
    "embeddings": (SMALL, 256, 30, 1),
    "little KV cache": (SMALL._replace(kv_tokens=10_000), 256, 1000, 200),
    "a slow first token": (Settings(prefill_seconds=1), 64, 100, 40),
}


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("load", LOADS)
def test_an_engine_keeps_its_throughput_with_a_queue_of_two_seconds_or_three_requests(
    load, streamed
):
    own, admitted = Overload(load, streamed, None), Overload(load, streamed, Admission())
    queue = sorted(admitted.waiting)[len(admitted.waiting) * 3 // 4]
    assert admitted.finished >= 0.93 * own.finished
    assert queue <= max(2 * admitted.finished / SECONDS, 3)


def test_an_engine_without_gauges_always_has_room():
    admission = Admission(has_gauges=False)
    for _ in range(1000):
        admission.enter(10**6, 0)
    assert (admission.has_room(0), admission.report(0).free_places) == (True, None)


def test_requests_that_never_reach_the_scheduler_do_not_close_an_engine_for_good():
    admission = Admission()
    while admission.has_room(0):
        admission.enter(10, 0)
    admission.note_gauges(0, 0, 1, 1)
    assert not admission.has_room(1)
    admission.note_gauges(0, 0, 3, 3)
    assert admission.has_room(3)
