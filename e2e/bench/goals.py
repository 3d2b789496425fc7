"""What each row is held to. A count of failures must hold in every repeat; the rest are medians."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from e2e.bench import idle, leaving, moving, prefixes, resizing, step, trace
from e2e.bench.balancer import cost, queueing
from e2e.bench.contenders import OURS
from e2e.bench.results import Row

_RELATIONS = {"≤": operator.le, "<": operator.lt, "≥": operator.ge}


@dataclass(frozen=True)
class Goal:
    what: str
    value: float
    relation: str
    bound: float
    # Where a bound that is not a constant comes from.
    basis: str = ""

    @property
    def met(self) -> bool:
        return bool(_RELATIONS[self.relation](self.value, self.bound))


def _leaving(row: Row) -> Iterator[Goal]:
    floor = row.median(leaving.FLOOR, "idle pod: seconds until GPU back")
    for kind in leaving.CLIENT_KINDS:
        lost, held = f"requests lost, {kind}", f"GPU-seconds after the last reply, {kind}"
        yield Goal(lost, row.worst(OURS, lost), "≤", 0)
        yield Goal(held, row.median(OURS, held), "≤", floor + 2.5, "a bare idle pod's + 2.5")
    gone = "idle pod: seconds until pod gone"
    yield Goal(gone, row.median(OURS, gone), "≤", 4)


def _resizing(row: Row) -> Iterator[Goal]:
    for version in resizing.RELEASES:
        ours, direct = f"{OURS}, {version}", f"direct, {version}"
        yield Goal(f"requests failed, {version}", row.worst(ours, "requests failed"), "≤", 0)
        for pause in ("seconds of pause, growth", "seconds of pause, shrink"):
            bound = 1.1 * row.median(direct, pause)
            yield Goal(f"{pause}, {version}", row.median(ours, pause), "≤", bound, "direct + 10%")


def _step(row: Row) -> Iterator[Goal]:
    ratio = row.median("HPA", step.SECONDS) / row.median(OURS, step.SECONDS)
    yield Goal(
        f"times sooner than an HPA that syncs every {step.HPA_SYNC_SECONDS} s", ratio, "≥", 10
    )


def _trace(row: Row) -> Iterator[Goal]:
    yield Goal("requests lost", row.worst(OURS, "requests lost"), "≤", 0)
    for each in ("GPU-seconds", trace.LATE):
        yield Goal(each, row.median(OURS, each), "<", row.median(trace.HPA, each), "the HPA's")


def _outside(row: Row) -> Iterator[Goal]:
    yield Goal("errors", row.worst(OURS, "errors"), "≤", 0)


def _sidecar(row: Row) -> Iterator[Goal]:
    for cpu in ("cpu_us_per_chunk_256", "cpu_us_per_chunk_2560"):
        bound = 1.5 * row.median("nginx", cpu)
        yield Goal(cpu, row.median(OURS, cpu), "≤", bound, "nginx + 50%")
    for measure, bound in (("added_p50_ms_256", 1), ("memory_mib_256", 64), ("start_s", 1)):
        yield Goal(measure, row.median(OURS, measure), "<", bound)


def _balancer(row: Row) -> Iterator[Goal]:
    ours, p95 = row.median(OURS, queueing.P95), queueing.P95
    yield Goal(p95, ours, "≤", row.median(queueing.SERVICE, p95) / 2, "half the Service's")
    for other in (queueing.HAPROXY, queueing.ROUTER):
        yield Goal(p95, ours, "≤", row.median(other, p95), other)
    yield Goal(queueing.LOST, row.worst(OURS, queueing.LOST), "≤", 0)
    cleared, ideal = (row.median(each, queueing.CLEARED) for each in (OURS, queueing.IDEAL))
    yield Goal(queueing.CLEARED, cleared, "≤", 1.2 * ideal, "the ideal + 20%")
    yield Goal(cost.ADDED, row.median(OURS, cost.ADDED), "<", 2)
    few, many = (f"cpu_us_per_chunk_{count}" for count in cost.STREAMS)
    yield Goal(many, row.median(OURS, many), "≤", 2 * row.median("nginx", many), "twice nginx")
    yield Goal(many, row.median(OURS, many), "≤", row.median(OURS, few), "that at 256")
    yield Goal("memory_mib_2560", row.median(OURS, "memory_mib_2560"), "<", 256)
    cpu, memory = (row.median(OURS, each) for each in (many, "memory_mib_2560"))
    for measure, bound, basis in (
        (many, 1.25 * cpu, "25%"),
        ("memory_mib_2560", memory + 128, "128"),
    ):
        movable = row.median(cost.MOVABLE, measure)
        yield Goal(f"{measure}, all movable", movable, "≤", bound, f"none movable + {basis}")


def _idle(row: Row) -> Iterator[Goal]:
    bound = row.median(idle.BARE, idle.GONE) + 1.5
    yield Goal(idle.GONE, row.median(idle.BALANCED, idle.GONE), "≤", bound, "a bare pod's + 1.5")


def _moving(row: Row) -> Iterator[Goal]:
    yield Goal(moving.LOST, row.worst(OURS, moving.LOST), "≤", 0)
    prefill = moving.PREFILL_SECONDS
    for measure, bound, basis in (
        (moving.FREED, moving.MOVE_AFTER_SECONDS + 6, "moveAfterSeconds + 6"),
        (moving.GAPS["drain"], prefill + 0.5, "the prefill + 0.5"),
        (moving.GAPS["kill"], prefill + 0.5, "the prefill + 0.5"),
        (moving.GAPS["lost node"], prefill + 5, "the prefill + 5"),
        (moving.RESIZE, moving.COMMIT_SECONDS + prefill + 1.5, "the commit and the prefill + 1.5"),
    ):
        yield Goal(measure, row.median(OURS, measure), "≤", bound, basis)


def _prefixes(row: Row) -> Iterator[Goal]:
    bound = 0.9 * row.median(prefixes.PINNED, prefixes.HITS)
    yield Goal(prefixes.HITS, row.median(OURS, prefixes.HITS), "≥", bound, "90% of pinned")


def _operator(row: Row) -> Iterator[Goal]:
    small, large = "operator at 50", "operator at 500"
    for measure, bound in (("peak_rss_mib", 250), ("steady_cores", 0.25), ("reaction_p99_s", 1)):
        yield Goal(f"{measure} at 500", row.median(large, measure), "<", bound)
    yield Goal("writes_at_rest at 500", row.worst(large, "writes_at_rest"), "≤", 0)
    for use in ("peak_rss_mib", "steady_cores", "cold_start_cpu_s"):
        growth = row.median(large, use) / row.median(small, use)
        yield Goal(f"{use} at 500, over that at 50", growth, "≤", 10)


# In the order of the report.
GOALS: dict[str, Callable[[Row], Iterator[Goal]]] = {
    "leaving": _leaving,
    "resizing": _resizing,
    "step": _step,
    "trace": _trace,
    "outside": _outside,
    "sidecar": _sidecar,
    "balancer": _balancer,
    "idle": _idle,
    "moving": _moving,
    "prefixes": _prefixes,
    "operator": _operator,
}
