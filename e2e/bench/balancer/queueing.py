"""How long requests wait, before four simulated engines with the costs of a 70B model."""

import asyncio
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate, count, islice
from random import Random
from typing import NamedTuple

import uvloop

from e2e.bench.balancer.stage import FRONT, Process, Stage, running
from e2e.bench.clients import Reply, ask, lost, session
from e2e.bench.contenders import OURS
from e2e.bench.results import Figures
from e2e.sim.scheduler import CostedScheduler
from e2e.sim.settings import Settings
from llmscaler.api.names import ENGINE_PORT, PROXY_PORT

# Splitwise's measurements of Llama-2-70B on four H100s.
COSTS = Settings(
    load_seconds=0,
    step_seconds=0.03,
    step_seconds_per_token=98e-6,
    step_seconds_per_request=0.35e-3,
    kv_tokens=450_000,
)
ENGINES = [f"127.0.1.{number}" for number in range(1, 5)]
BALANCERS = [FRONT, "127.0.2.2"]
SLOTS, LOAD = 64, 0.8
# The tokens of a prompt, and its share of the requests.
PROMPTS = {200: 0.6, 1500: 0.3, 5000: 0.1}
OUTPUT_TOKENS = (32, 96)
WARM_UP_SECONDS, MEASURED_SECONDS = 5, 40
HAPROXY_MAXCONNS = (24, 32, 64)
ROUTER_OPTIONS = {
    "cache_aware": ["--policy=cache_aware"],
    "cache_aware, by load": [
        *("--policy=cache_aware", "--balance-abs-threshold=0", "--balance-rel-threshold=1.0"),
    ],
}
BACKLOG_REQUESTS, BACKLOG_SLOTS = 160, 8

SERVICE, HAPROXY, ROUTER, IDEAL = "Service", "HAProxy", "SGLang router", "ideal split"
P95, P50, LOST = "p95 seconds to first token", "median seconds to first token", "requests lost"
CLEARED = "seconds to clear a backlog after 1 → 4"


class Job(NamedTuple):
    prompt_tokens: int
    output_tokens: int


def jobs(seed: int) -> Iterator[Job]:
    dice = Random(seed)
    while True:
        yield Job(
            dice.choices(list(PROMPTS), list(PROMPTS.values()))[0], dice.randint(*OUTPUT_TOKENS)
        )


def capacity() -> float:
    """Requests a second, of one engine that never runs out of them."""
    scheduler, left, seconds, finished = CostedScheduler(SLOTS, COSTS), {}, 0.0, 0
    for name, job in zip(map(str, range(4000)), jobs(0), strict=False):
        lengths = {"max_tokens": job.output_tokens, "prompt_tokens": job.prompt_tokens}
        scheduler.handle({"add": name, **lengths})
        left[name] = job.output_tokens
    while finished < 3000:
        for name in scheduler.step(seconds)["tokens"]:
            left[name] -= 1
            finished += not left[name]
        seconds += scheduler.step_seconds
    return finished / seconds


def latency(stage: Stage) -> Figures:
    """All get the same requests at the same times. A baseline's best setting counts."""
    seed, rate = time.time_ns(), LOAD * capacity() * len(ENGINES)
    dice = Random(seed)
    gaps = (dice.expovariate(rate) for _ in count())
    times = list(accumulate(islice(gaps, round(rate * (WARM_UP_SECONDS + MEASURED_SECONDS)))))
    work = list(islice(jobs(seed), len(times)))

    def trial(name: str, urls: Sequence[str], *fronts: Process) -> dict[str, float]:
        with running(*fronts):
            targets = [dice.choice(urls) for _ in work]
            replies = uvloop.run(_send(work, targets, times))
        measured = (r for r, at in zip(replies, times, strict=True) if at >= WARM_UP_SECONDS)
        waits = [reply.first_token - reply.sent for reply in measured if reply.first_token]
        p95 = statistics.quantiles(waits, n=20)[-1]
        print(f"{name}: p95 {p95:.2f} s", file=sys.stderr)
        return {P95: p95, P50: statistics.median(waits), LOST: lost(replies)}

    def best(trials: Iterator[dict[str, float]]) -> dict[str, float]:
        return min(trials, key=lambda each: (each[LOST], each[P95]))

    front = _urls([FRONT])
    with running(*(stage.engine(ip, COSTS, SLOTS) for ip in ENGINES)):
        with running(*map(stage.sidecar, ENGINES)):
            balancers = (stage.balancer(ip, ENGINES, BALANCERS) for ip in BALANCERS)
            ours = trial(OURS, _urls(BALANCERS), *balancers)
        return {
            OURS: ours,
            SERVICE: trial(SERVICE, _urls(ENGINES, ENGINE_PORT)),
            HAPROXY: best(
                trial(f"maxconn {n}", front, stage.haproxy(ENGINES, n)) for n in HAPROXY_MAXCONNS
            ),
            ROUTER: best(
                trial(name, front, stage.sglang_router(ENGINES, options))
                for name, options in ROUTER_OPTIONS.items()
            ),
        }


def backlog(stage: Stage) -> Figures:
    """From when three more engines serve. Ideally, all four had been dealt equal work then."""
    work = list(islice(jobs(time.time_ns()), BACKLOG_REQUESTS))
    with ExitStack() as stack:
        stack.enter_context(running(*(stage.engine(ip, COSTS, BACKLOG_SLOTS) for ip in ENGINES)))
        stack.enter_context(running(stage.sidecar(ENGINES[0])))
        stack.enter_context(running(*(stage.balancer(ip, ENGINES, BALANCERS) for ip in BALANCERS)))

        def grow() -> float:
            stack.enter_context(running(*map(stage.sidecar, ENGINES[1:])))
            return time.monotonic()

        async def while_growing() -> tuple[list[Reply], float]:
            targets = _urls(BALANCERS) * (len(work) // 2)
            return await asyncio.gather(_send(work, targets), asyncio.to_thread(grow))

        replies, grown = uvloop.run(while_growing())
        # What the first engine had begun is left out, in the ideal's favour.
        left = [j for j, r in zip(work, replies, strict=True) if (r.first_token or grown) >= grown]
        began = time.monotonic()
        ideal = uvloop.run(_send(left, _dealt(left)))
    return {
        OURS: {CLEARED: _last(replies) - grown, f"{LOST}, of the backlog": lost(replies)},
        IDEAL: {CLEARED: _last(ideal) - began},
    }


def _dealt(work: Sequence[Job]) -> list[str]:
    """By lengths that no balancer knows beforehand."""
    seconds, targets = dict.fromkeys(_urls(ENGINES, ENGINE_PORT), 0.0), []
    per_output_token = COSTS.step_seconds / BACKLOG_SLOTS + COSTS.step_seconds_per_request
    for job in work:
        targets.append(url := min(seconds, key=seconds.__getitem__))
        seconds[url] += job.prompt_tokens * COSTS.step_seconds_per_token
        seconds[url] += job.output_tokens * per_output_token
    return targets


def _last(replies: Sequence[Reply]) -> float:
    return max(reply.completed or 0 for reply in replies)


def _urls(ips: Sequence[str], port: int = PROXY_PORT) -> list[str]:
    return [f"http://{ip}:{port}" for ip in ips]


async def _send(
    work: Sequence[Job], targets: Sequence[str], times: Sequence[float] | None = None
) -> list[Reply]:
    began, tasks = time.monotonic(), []
    async with session(keep_alive=True) as client, asyncio.TaskGroup() as group:
        for job, url, second in zip(work, targets, times or [0] * len(work), strict=True):
            if (early := began + second - time.monotonic()) > 0:
                await asyncio.sleep(early)
            # No two share a prefix, and a token is four bytes.
            prompt = f"{time.time_ns():x}"[::-1] + " the" * (job.prompt_tokens - 1)
            tasks.append(group.create_task(ask(client, url, job.output_tokens, prompt)))
    return [task.result() for task in tasks]
