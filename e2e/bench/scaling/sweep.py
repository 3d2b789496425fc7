"""Finds what each contender costs at an attainment. Every run is saved, so a sweep can resume."""

import bisect
import gc
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from e2e.bench.results import FOLDER
from e2e.bench.scaling import peers
from e2e.bench.scaling.contenders import CONTENDERS, Setting
from e2e.bench.scaling.loads import LEAD_IN_SECONDS, WORKLOADS, arrivals_of
from llmscaler.api.spec import Balancer
from llmscaler.simulator.cluster import Cluster
from llmscaler.simulator.engine import Profile
from llmscaler.simulator.replay import Result, percentile, replay

RUNS = FOLDER / "scaling"
GOALS = (0.95, 0.99)


class Point(NamedTuple):
    # The mean number that held GPUs, over the trace's length.
    replicas: float
    attainment: float
    p99_seconds: float


@dataclass(frozen=True)
class Sweep:
    traces: Path
    contender: str
    workload: str
    start_seconds: int
    seed: int
    half: str = "report"
    variant: tuple[float, ...] = ()

    def cost_at(self, goal: float) -> Point | None:
        """None if no setting that was tried reaches it."""
        # What was best for one goal on the first half may be better for another on the second.
        points = (self.tuned(each).search(goal) for each in GOALS)
        return min(filter(None, points), default=None)

    def tuned(self, goal: float) -> "Sweep":
        variants = CONTENDERS[self.contender].variants
        if len(variants) == 1:
            return replace(self, variant=variants[0])

        def cost(variant: tuple[float, ...]) -> float:
            point = replace(self, half="tune", seed=0, variant=variant).search(goal)
            return point.replicas if point else math.inf

        # If none reaches it, the most generous.
        return replace(self, variant=min(reversed(variants), key=cost))

    def search(self, goal: float) -> Point | None:
        contender = CONTENDERS[self.contender]
        ladder = contender.ladder
        # Out from where its other sweeps have ended, in doubling steps, and then by halves.
        short, enough, step = -1, len(ladder), 1
        index = self._guess(goal)
        while enough - short > 1:
            is_enough = self._point(ladder[index]).attainment >= goal
            short, enough = (short, index) if is_enough else (index, enough)
            index, step = index - step if is_enough else index + step, step * 2
            index = index if short < index < enough else (short + enough) // 2
        below = None
        for point in self.frontier():
            if point.attainment >= goal:
                return (
                    point if below is None or contender.is_fixed else _between(below, point, goal)
                )
            below = point
        return None

    def frontier(self) -> Iterator[Point]:
        """Of the runs so far, the cheapest first."""
        best = -1.0
        for point in sorted(self._saved().values()):
            if point.attainment > best:
                best = point.attainment
                yield point

    def _guess(self, goal: float) -> int:
        ladder = [str(each) for each in CONTENDERS[self.contender].ladder]
        others = sorted(RUNS.glob(f"{self.contender}_{self.workload}_*"))
        for saved in (self._saved(), *(_read(each) for each in others)):
            if passing := [
                ladder.index(r) for r, point in saved.items() if point.attainment >= goal
            ]:
                return min(passing)
            if saved and goal > GOALS[0]:
                return max(map(ladder.index, saved))
        return len(ladder) // 3

    @property
    def _file(self) -> Path:
        parts = (self.contender, self.workload, self.half, self.start_seconds, self.seed)
        return RUNS / f"{'_'.join(map(str, (*parts, *self.variant)))}.json"

    def _saved(self) -> dict[str, Point]:
        return _read(self._file) if self._file.exists() else {}

    def _point(self, rung: float) -> Point:
        if str(rung) not in (saved := self._saved()):
            saved[str(rung)] = self._run(rung)
            RUNS.mkdir(parents=True, exist_ok=True)
            (draft := RUNS / f".{os.getpid()}").write_text(json.dumps(saved))
            draft.replace(self._file)
        return saved[str(rung)]

    def _run(self, rung: float) -> Point:
        contender, target = CONTENDERS[self.contender], WORKLOADS[self.workload].target
        trace = arrivals_of(self.traces, self.workload, self.half, self.seed)
        gc.freeze()
        setting = Setting(rung, self.variant, target, peers.work_by_second(trace, Profile()))
        balancer = Balancer() if contender.has_balancer else None
        cluster = Cluster(Profile(), balancer, self.start_seconds, self.seed)
        size = int(rung) if contender.is_fixed else setting.first_size
        result = replay(trace, cluster, size, contender.make(setting), target)
        return score(result)


def _read(file: Path) -> dict[str, Point]:
    return {rung: Point(*values) for rung, values in json.loads(file.read_text()).items()}


def score(result: Result) -> Point:
    """Past the last arrival, each would pay for as long as its rule takes to shrink."""
    first = bisect.bisect(result.requests, float(LEAD_IN_SECONDS), key=lambda each: each.arrived)
    held = result.held[LEAD_IN_SECONDS : math.ceil(result.requests[-1].arrived)]
    scored = replace(result, requests=result.requests[first:], on_time=result.on_time[first:])
    return Point(fmean(held), scored.attainment, percentile(scored.first_token_seconds(), 99) or 0)


def _between(below: Point, above: Point, goal: float) -> Point:
    """Linear in the logarithm of the late share."""
    low, wanted, high = (
        math.log(max(1 - a, 1e-4)) for a in (below.attainment, goal, above.attainment)
    )
    share = (low - wanted) / (low - high)
    return Point(*(a + share * (b - a) for a, b in zip(below, above, strict=True)))._replace(
        attainment=goal
    )
