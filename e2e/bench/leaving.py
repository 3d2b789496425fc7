"""Scaling down: the requests that it loses, and how long the GPU is then held for nothing."""

import asyncio
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from e2e.bench.clients import closed_loop, lost
from e2e.bench.contenders import (
    ENGINE_DRAIN,
    OURS,
    SERVE,
    SIGNED,
    UNROUTE_SECONDS,
    Ours,
    Plain,
    arena,
    sleep,
)
from e2e.bench.holdings import Holdings
from e2e.bench.results import Figures
from e2e.harness.namespace import Namespace

FLOOR = "no hook"
# Whether each keeps its connection.
CLIENT_KINDS = {"keep-alive": True, "new connections": False}
CLIENTS = 8
TOKENS = (20, 60, 120)
WARM_UP_SECONDS = 2


async def measure() -> Figures:
    figures: Figures = defaultdict(dict)
    async with arena() as space:
        holdings = Holdings(space)
        entries = [
            (label, kind, contender)
            for kind in CLIENT_KINDS
            for label, contender in _contenders(space, kind.split()[0]).items()
        ]
        urls = await asyncio.gather(*(contender.start(2) for _, _, contender in entries))
        rounds = (
            _under_load(contender, url, kind, holdings)
            for (_, kind, contender), url in zip(entries, urls, strict=True)
        )
        for (label, _, _), values in zip(entries, await asyncio.gather(*rounds), strict=True):
            figures[label] |= values
        pairs = {who: [c for label, _, c in entries if label == who] for who in (OURS, FLOOR)}
        idle = await asyncio.gather(*(when_idle(pair, holdings) for pair in pairs.values()))
        for label, values in zip(pairs, idle, strict=True):
            figures[label] |= values
    return figures


def _contenders(space: Namespace, suffix: str) -> dict[str, Ours | Plain]:
    serve = (*SERVE, *SIGNED)
    script = Path(__file__).with_name("poll_metrics.py").read_text()
    poll = {"exec": {"command": ["python3", "-c", script, str(UNROUTE_SECONDS)]}}
    return {
        OURS: Ours(space, f"ours-{suffix}", {"engine": {"args": SIGNED}}),
        FLOOR: Plain(space, f"bare-{suffix}", serve),
        "sleep and drain": Plain(
            space, f"sleep-{suffix}", (*serve, *ENGINE_DRAIN), sleep(15), grace_seconds=60
        ),
        "poll metrics": Plain(space, f"poll-{suffix}", serve, poll),
    }


async def _under_load(
    contender: Ours | Plain, url: str, kind: str, holdings: Holdings
) -> dict[str, float]:
    # Until kube-proxy has both pods, every client would connect to the first.
    await asyncio.sleep(UNROUTE_SECONDS)
    async with closed_loop(url, CLIENTS, TOKENS, keep_alive=CLIENT_KINDS[kind]) as replies:
        await asyncio.sleep(WARM_UP_SECONDS)
        asked = time.monotonic()
        await contender.scale(1)
        victim = await holdings.next_to_end(contender.name, asked)
    its_own = [reply for reply in replies if reply.model == victim.ip]
    if not its_own:
        raise RuntimeError(f"no client had reached {victim.pod}, so its removal shows nothing")
    last_reply = max(asked, *(reply.completed or 0 for reply in its_own))
    return {
        f"requests sent, {kind}": len(replies),
        f"requests lost, {kind}": lost(replies),
        f"GPU-seconds after the last reply, {kind}": victim.ended - last_reply,
        f"seconds until the GPU is back, {kind}": victim.ended - asked,
    }


async def when_idle(contenders: list[Ours | Plain], holdings: Holdings) -> dict[str, float]:
    """The mean over their last pods, with the steps that ours report on the way."""
    timings = await asyncio.gather(*(_remove_last(each, holdings) for each in contenders))
    return {
        f"idle pod: seconds until {step}": fmean(each[step] for each in timings)
        for step in timings[0]
    }


async def _remove_last(contender: Ours | Plain, holdings: Holdings) -> dict[str, float]:
    space, before = contender.space, time.monotonic()
    pod = max(holdings.of(contender.name), key=lambda each: each.ended).pod
    await contender.scale(0)
    asked = time.monotonic()
    steps: dict[str, float] = {}

    def note_steps() -> bool:
        for step in space.departures.versions.get(pod, {}):
            steps.setdefault(step, time.monotonic() - asked)
        return "pod gone" in steps

    await space.until(note_steps, f"{pod} to go")
    holding = await holdings.next_to_end(contender.name, before)
    gone = steps.pop("pod gone")
    return steps | {"GPU back": holding.ended - asked, "pod gone": gone}
