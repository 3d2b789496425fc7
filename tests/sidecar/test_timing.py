"""Requests are counted and timed once, and a balancer with a target serves those it can save."""

import asyncio

from llmscaler.api.traffic import Target
from tests.sidecar.rig import eventually
from tests.sidecar.test_balancer import WHOLE, ask, balancer, balancing, engine, metric, queues

__all__ = ["ask", "balancer", "engine"]

TARGET = Target(first_token_seconds=1)


async def test_a_request_is_counted_and_judged_at_the_first_pod_alone(engine, balancer, ask):
    only = await engine()
    only.finish()
    front = await balancer()
    await only.sidecar.intend(target=TARGET)
    await front.intend(balancing=balancing(), target=TARGET)
    late = ask(front)
    await asyncio.sleep(1.2)
    await front.intend(balancing=balancing(only), target=TARGET)
    assert [await late, await ask(front), await ask(only.sidecar)] == [WHOLE] * 3
    states = [
        await pod.reaches(lambda state: not state.load.requests) for pod in (front, only.sidecar)
    ]
    counts = [(each.load.arrivals.requests, each.load.arrivals.late) for each in states]
    assert counts == [(2, 1), (1, 0)]
    assert 1 < await metric(front, "llmscaler_queue_wait_seconds_sum", "") < 10


async def test_one_that_is_late_anyway_lets_the_shortest_pass(engine, balancer, ask):
    only, front = await engine(slots=1), await balancer()
    target = Target(first_token_seconds=4)
    await front.intend(balancing=balancing(), target=target)
    ask(front, name="late")
    await asyncio.sleep(3.1)
    for count, name in enumerate(("longer one", "short"), 2):
        ask(front, name=name)
        await queues(front, count)
    await front.intend(balancing=balancing(only), target=target)
    await eventually(lambda: len(only.seen) == 3)
    assert [each["name"] for each in only.seen] == ["short", "longer one", "late"]
