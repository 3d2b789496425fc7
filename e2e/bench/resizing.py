"""An engine goes from 2 ranks to 4 and back, under requests that arrive at a steady pace."""

import asyncio
import secrets
import shlex
import time
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise, takewhile

import aiohttp

from e2e.bench.clients import Reply, ask, lost, open_loop, session
from e2e.bench.contenders import (
    ENGINE_DRAIN,
    OURS,
    SERVE,
    UNROUTE_SECONDS,
    Ours,
    Plain,
    arena,
    sleep,
)
from e2e.bench.holdings import Holdings
from e2e.bench.results import Figures
from e2e.harness.namespace import Namespace
from e2e.harness.objects import ELASTIC, release
from e2e.scenarios.steps import is_ready

# The first finishes its open requests before it commits. The second only pauses them.
RELEASES = ("0.33", "0.31")
SMALL, LARGE = 2, 4
# The gaps between first tokens show a pause to within this.
TICK_SECONDS = 0.05
TOKENS = (40, 1, 1, 1, 1)
REST_SECONDS = 2.5

_RAY = f"ray start --head --include-dashboard=false --num-gpus={LARGE}"
_ELASTIC_FLAGS = (
    "--data-parallel-backend=ray",
    f"--data-parallel-size={SMALL}",
    f"--data-parallel-size-local={SMALL}",
    "--api-server-count=1",
    "--enable-expert-parallel",
    "--enable-eplb",
    "--eplb-config.use_async=false",
    "--enable-elastic-ep",
    f"--elastic-ep-max-dp-size={LARGE}",
)


@dataclass
class Direct:
    """Calls the engine's own route."""

    plain: Plain
    url: str = ""

    async def start(self, ranks: int) -> str:
        self.url = await self.plain.start(1)
        return self.url

    async def resize(self, ranks: int) -> None:
        body = {"new_data_parallel_size": ranks}
        async with aiohttp.request("POST", f"{self.url}/scale_elastic_ep", json=body) as reply:
            reply.raise_for_status()


@dataclass
class Restarted:
    """Changes the size in the pod's template."""

    plain: Plain

    async def start(self, ranks: int) -> str:
        self._set(ranks)
        return await self.plain.start(1)

    async def resize(self, ranks: int) -> None:
        plain = self.plain
        [old] = (pod["metadata"]["name"] for pod in plain.pods())
        self._set(ranks)
        await plain.space.apply(plain.manifest(1))
        await plain.space.until(
            lambda: old not in plain.space.all_pods and any(map(is_ready, plain.pods())),
            f"{plain.name} to restart",
        )

    def _set(self, ranks: int) -> None:
        self.plain.command = (*SERVE, *ENGINE_DRAIN, f"--data-parallel-size={ranks}")
        self.plain.gpus = ranks


Contender = Ours | Direct | Restarted


async def measure() -> Figures:
    async with arena() as space:
        holdings = Holdings(space)
        contenders = _contenders(space)
        urls = await asyncio.gather(*(each.start(SMALL) for each in contenders.values()))
        rounds = await asyncio.gather(*map(_up_and_down, contenders.values(), urls))
        for contender, values in zip(contenders.values(), rounds, strict=True):
            name = contender.name if isinstance(contender, Ours) else contender.plain.name
            values["most GPUs held"] = holdings.peak(name)
    return dict(zip(contenders, rounds, strict=True))


def _contenders(space: Namespace) -> dict[str, Contender]:
    contenders: dict[str, Contender] = {}
    direct = ("sh", "-c", f"{_RAY} && exec {shlex.join((*SERVE, *_ELASTIC_FLAGS))}")
    for version in RELEASES:
        engine, suffix = release(f"{version}.0"), version.replace(".", "-")
        spec = {"engine": engine, "elastic": ELASTIC | {"ranksPerPod": LARGE}}
        contenders[f"{OURS}, {version}"] = Ours(space, f"ours-{suffix}", spec)
        env = [*engine["env"], {"name": "RAY_AUTH_TOKEN", "value": secrets.token_hex()}]
        contenders[f"direct, {version}"] = Direct(
            Plain(space, f"direct-{suffix}", direct, gpus=LARGE, env=env)
        )
    return contenders | {
        "restart": Restarted(Plain(space, "restart", strategy="Recreate")),
        "rolling restart": Restarted(Plain(space, "rolling", pre_stop=sleep(UNROUTE_SECONDS))),
    }


async def _up_and_down(contender: Contender, url: str) -> dict[str, float]:
    done = False
    ticks = takewhile(lambda _: not done, count())
    arrivals = ((tick * TICK_SECONDS, TOKENS[tick % len(TOKENS)]) for tick in ticks)
    spans = {}
    async with session(keep_alive=False) as client, asyncio.TaskGroup() as group:
        load = group.create_task(open_loop(partial(ask, client, url), arrivals))
        await asyncio.sleep(REST_SECONDS)
        for change, ranks in (("growth", LARGE), ("shrink", SMALL)):
            began = time.monotonic()
            await contender.resize(ranks)
            await asyncio.sleep(REST_SECONDS)
            spans[change] = (began, time.monotonic())
        done = True
    replies = load.result()
    pauses = {f"seconds of pause, {name}": _pause(replies, *span) for name, span in spans.items()}
    return {"requests sent": len(replies), "requests failed": lost(replies), **pauses}


def _pause(replies: list[Reply], start: float, end: float) -> float:
    """The longest time in which no request got its first token."""
    firsts = (reply.first_token or 0 for reply in replies)
    moments = sorted([start, end, *(each for each in firsts if start < each < end)])
    return max(later - earlier for earlier, later in pairwise(moments))
