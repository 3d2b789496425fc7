"""Which sweeps are run, and their tables and picture."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, geometric_mean

from matplotlib.figure import Figure

from e2e.bench.report import table
from e2e.bench.scaling import contenders as who
from e2e.bench.scaling.loads import TYPICAL, WORKLOADS
from e2e.bench.scaling.sweep import GOALS, Point, Sweep

START_SECONDS, OTHER_STARTS = 120, (30, 300)
# Ours, the other, the loads, the attainment, and the most that the ratio must and should be.
RATIOS = (
    (who.OURS, who.HPA, TYPICAL, 0.95, 0.85, 0.80),
    (who.OURS, who.HPA, TYPICAL, 0.99, 0.70, 0.65),
    (who.OURS, who.HPA, ("Burst",), 0.95, 0.70, 0.60),
    (who.OURS, who.HPA, ("Long",), 0.95, 0.70, 0.60),
    (who.OURS_ALONE, who.CONCURRENCY, ("Chat",), 0.95, 0.80, 0.72),
    *((who.OURS, who.HPA_BALANCED, TYPICAL, goal, 0.95, 0.90) for goal in GOALS),
    *((who.OURS, peer, TYPICAL, goal, 1, 1) for peer in who.PEERS for goal in GOALS),
    *((who.OURS, who.ORACLE, TYPICAL, goal, 1.15, 1.05) for goal in GOALS),
)
DRAWN = {
    who.OURS: "#1a66c2",
    who.HPA_BALANCED: "#e0912f",
    who.HPA: "#555b63",
    who.ORACLE: "#9cc39c",
}


@dataclass(frozen=True)
class Plan:
    traces: Path
    seeds: int

    def sweeps(self, contender: str, workload: str, start: int = START_SECONDS) -> list[Sweep]:
        """One for each seed, and none where it is not run."""
        is_main = contender in (who.OURS, who.HPA)
        is_everywhere = is_main or contender in ("default HPA", "fixed size")
        alone = (who.OURS_ALONE, who.CONCURRENCY, who.ORACLE_ALONE)
        loads = ("Chat",) if contender in alone else TYPICAL
        if start != START_SECONDS:
            count = int(is_main and workload in TYPICAL)
        elif workload in loads:
            count = self.seeds if is_main else 1
        else:
            count = int(is_everywhere)
        return [Sweep(self.traces, contender, workload, start, seed) for seed in range(count)]

    def groups(self) -> Iterator[list[Sweep]]:
        """Each shares its runs, so it is for one process."""
        starts = (START_SECONDS, *OTHER_STARTS)
        for contender in who.CONTENDERS:
            for workload in WORKLOADS:
                yield [each for start in starts for each in self.sweeps(contender, workload, start)]

    def cost(
        self, contender: str, workload: str, goal: float, start: int = START_SECONDS
    ) -> Point | None:
        """The mean over the seeds."""
        points = [each.cost_at(goal) for each in self.sweeps(contender, workload, start)]
        reached = [each for each in points if each]
        is_reached = reached and len(reached) == len(points)
        return Point(*map(fmean, zip(*reached, strict=True))) if is_reached else None

    def ratio(
        self, ours: str, other: str, loads: Sequence[str], goal: float, start: int = START_SECONDS
    ) -> float | None:
        """Over the loads on which the other reaches the goal. None if ours misses it on any."""
        pairs = [[self.cost(each, load, goal, start) for each in (ours, other)] for load in loads]
        ratios = [mine.replicas / theirs.replicas for mine, theirs in pairs if mine and theirs]
        return geometric_mean(ratios) if ratios and all(mine for mine, _ in pairs) else None


def tables(plan: Plan) -> str:
    return "\n\n".join([_ratios(plan), _costs(plan), _starts(plan)]) + "\n"


def _ratios(plan: Plan) -> str:
    def rows() -> Iterator[Sequence[str]]:
        for ours, other, loads, goal, must, aim in RATIOS:
            ratio = plan.ratio(ours, other, loads, goal)
            verdict = "**no**" if ratio is None or ratio > must else "yes"
            where = "typical" if loads == TYPICAL else loads[0]
            yield other, where, f"{goal:.0%}", _number(ratio, 2), f"{must:.2f}; {aim:.2f}", verdict

    return table(("Ours over", "Load", "On time", "Ratio", "Goal; aim", "Goal met"), rows())


def _costs(plan: Plan) -> str:
    def cell(contender: str, workload: str) -> str:
        if not plan.sweeps(contender, workload):
            return ""
        points = [plan.cost(contender, workload, goal) for goal in GOALS]
        tail = f" ({points[0].p99_seconds:.0f} s)" if points[0] else ""
        return _both(each.replicas if each else None for each in points) + tail

    rows = ((name, *(cell(name, load) for load in WORKLOADS)) for name in who.CONTENDERS)
    return table(("Replicas at 95% / 99% (p99 first token at 95%)", *WORKLOADS), rows)


def _starts(plan: Plan) -> str:
    def cell(loads: Sequence[str], start: int) -> str:
        return _both((plan.ratio(who.OURS, who.HPA, loads, goal, start) for goal in GOALS), 2)

    rows = (
        (f"{start} s", *(cell([load], start) for load in TYPICAL), cell(TYPICAL, start))
        for start in sorted((START_SECONDS, *OTHER_STARTS))
    )
    return table(("Ours over the tuned HPA, with starts of", *TYPICAL, "typical"), rows)


def _both(values: Iterable[float | None], digits: int = 1) -> str:
    return " / ".join(_number(each, digits) for each in values)


def _number(value: float | None, digits: int) -> str:
    return "never" if value is None else f"{value:.{digits}f}"


def draw(plan: Plan, path: Path) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for column, workload in enumerate(TYPICAL, 1):
        axes = figure.add_subplot(1, len(TYPICAL), column)
        for contender, colour in DRAWN.items():
            sweep, *_ = plan.sweeps(contender, workload)
            # A contender's best variant may differ from one goal to the other.
            points, best = [], 0.85
            for point in sorted(p for goal in GOALS for p in sweep.tuned(goal).frontier()):
                if best < point.attainment and best < 0.995:
                    points.append(point)
                    best = point.attainment
            late = [max(100 * (1 - each.attainment), 0.1) for each in points]
            label = f"llmscaler ({contender})" if contender == who.OURS else contender
            axes.plot([each.replicas for each in points], late, "o-", color=colour, label=label)
        axes.set(title=workload, xlabel="replicas on average", yscale="log", ylim=(16, 0.09))
        axes.set_yticks([10, 5, 1, 0.1], ["90%", "95%", "99%", "99.9%"])
        axes.set_ylabel("requests on time" if column == 1 else "")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(DRAWN))
    figure.suptitle("Simulated: cost against attainment, with starts of 120 s")
    figure.savefig(path)
