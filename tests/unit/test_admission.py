"""Admission before the simulated engine's scheduler, on a virtual clock."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count

import pytest

from e2e.sim.scheduler import CostedScheduler, Scheduler
from e2e.sim.settings import Settings
from llmscaler.protocol.admission import Admission

# Fits to Llama-3.1-8B on one H100, and Llama-2-70B on four.
SMALL = Settings(step_seconds=0.0065, step_seconds_per_token=2e-5, step_seconds_per_request=3e-4)
LARGE = Settings(step_seconds=0.03, step_seconds_per_token=1e-4, step_seconds_per_request=3.5e-4)
# From a change in the sidecar to the next request's arrival at the engine.
LAG_SECONDS = 0.02


@dataclass
class Outcome:
    finished: int = 0
    # How many requests the engine had waiting, at each of its steps.
    waiting: list = field(default_factory=list)


def overload(settings, slots, prompt, output, *, streamed, admission, seconds=30):
    """With no admission, the engine has a queue of its own at all times."""
    engine = (CostedScheduler if settings.has_costs else Scheduler)(slots, settings)
    names, left, tickets, on_the_way = map(str, count()), {}, {}, deque()
    outcome, gauges = Outcome(), {"waiting": 0, "running": 0}
    now = next_step = read_at = 0
    while (now := now + 0.002) < seconds:
        while admission.has_room(now) if admission else len(left) < 3 * slots:
            left[name := next(names)] = output
            on_the_way.append((now + LAG_SECONDS, name))
            if admission:
                tickets[name] = admission.enter(4 * prompt, now)
                tickets[name].is_streamed = streamed
        while on_the_way and on_the_way[0][0] <= now:
            name = on_the_way.popleft()[1]
            engine.handle({"add": name, "max_tokens": output, "prompt_tokens": prompt})
        if now >= next_step:
            report = engine.step(now)
            next_step, gauges = now + engine.step_seconds, report.get("gauges", gauges)
            outcome.waiting.append(gauges["waiting"])
            for name in report["tokens"]:
                left[name] -= 1
                if admission and streamed:
                    admission.note_output(tickets[name], now)
                if not left[name]:
                    outcome.finished += 1
                    del left[name]
                    if admission:
                        admission.leave(tickets.pop(name), now)
        if admission and now - read_at >= (0.2 if admission.needs_reading(now) else 1):
            admission.note_gauges(gauges["waiting"], gauges["running"], now, now)
            read_at = now
    return outcome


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
def test_an_engine_is_not_held_below_its_own_throughput(load, streamed):
    own = overload(*LOADS[load], streamed=streamed, admission=None)
    admitted = overload(*LOADS[load], streamed=streamed, admission=Admission())
    print(
        own.finished, admitted.finished, sorted(admitted.waiting)[len(admitted.waiting) * 9 // 10]
    )
    assert admitted.finished >= 0.93 * own.finished


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("load", LOADS)
def test_the_engines_own_queue_is_mostly_under_a_second_of_its_work(load, streamed):
    outcome = overload(*LOADS[load], streamed=streamed, admission=Admission())
    mostly = sorted(outcome.waiting)[len(outcome.waiting) * 3 // 4]
    assert mostly <= max(outcome.finished / 30, 2)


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
