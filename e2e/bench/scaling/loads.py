"""The five loads, made from a folder of public traces. Each is cut in two halves."""

import bisect
import csv
import gzip
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from llmscaler.api.traffic import Target
from llmscaler.simulator import traces
from llmscaler.simulator.replay import DEFAULT_TARGET, Arrival

HALVES = ("tune", "report")
HOUR, WINDOW_SECONDS = 3600, 600
# Each half begins with this much of what came before it, which is not scored.
LEAD_IN_SECONDS = 600


@dataclass(frozen=True)
class Workload:
    # From the folder, the half and a seed.
    make: Callable[[Path, int, int], list[Arrival]]
    target: Target = DEFAULT_TARGET


def _recorded(path: str, factor: float) -> Callable[[Path, int, int], list[Arrival]]:
    def make(folder: Path, half: int, seed: int) -> list[Arrival]:
        whole = traces.spread(traces.parse((folder / path).read_text()).arrivals, seed)
        middle = whole[-1].seconds / 2
        begins, ends = (middle - LEAD_IN_SECONDS, math.inf) if half else (0, middle)
        part = [
            each._replace(seconds=each.seconds - begins)
            for each in whole
            if begins <= each.seconds < ends
        ]
        return traces.scaled(part, factor, seed)

    return make


def _drawn(
    model: str, hours: tuple[int, int], share: float, stretch: int
) -> Callable[[Path, int, int], list[Arrival]]:
    """ServeGen has each client's rate and gaps for every ten minutes, and no single arrivals."""

    def make(folder: Path, half: int, seed: int) -> list[Arrival]:
        first, last = hours
        length = (last - first) * HOUR / 2
        begins, length = first * HOUR + half * length - LEAD_IN_SECONDS, length + LEAD_IN_SECONDS
        dice, arrivals = random.Random(seed), []
        lengths = _lengths(folder / f"servegen/{model}-lengths.csv.gz")
        # All change their rates on the same marks, which would move the total in false steps.
        phases: dict[str, float] = defaultdict(lambda: dice.uniform(0, WINDOW_SECONDS))
        for row in _rows(folder / f"servegen/{model}-rates.csv.gz"):
            client, start = row["client"], float(row["start_s"])
            if client not in lengths or not -2 * WINDOW_SECONDS < start - begins < length:
                continue
            prompts, outputs = (_nearest(lengths[client][f], start) for f in _FIELDS)
            for offset in _offsets(row, share, dice):
                if 0 <= (seconds := start + phases[client] + offset - begins) < length:
                    prompt, output = (stretch * _draw(each, dice) for each in (prompts, outputs))
                    arrivals.append(Arrival(seconds, round(prompt), max(round(output), 1)))
        return sorted(arrivals)

    return make


_FIELDS = ("input_tokens", "output_tokens")
# The shares of requests, and the lengths that they do not exceed.
Quantiles = tuple[list[float], list[float]]


def _rows(path: Path) -> list[dict[str, str]]:
    with gzip.open(path, "rt") as file:
        return list(csv.DictReader(file))


def _lengths(path: Path) -> dict[str, dict[str, dict[float, Quantiles]]]:
    found: dict[str, dict[str, dict[float, Quantiles]]] = defaultdict(lambda: defaultdict(dict))
    for row in _rows(path):
        names = [name for name in row if name.startswith("q")]
        quantiles = [float(name[1:]) for name in names], [float(row[name]) for name in names]
        found[row["client"]][row["field"]][float(row["start_s"])] = quantiles
    return found


def _nearest(by_start: dict[float, Quantiles], start: float) -> Quantiles:
    return by_start[min(by_start, key=lambda each: abs(each - start))]


def _draw(quantiles: Quantiles, dice: random.Random) -> float:
    (shares, values), share = quantiles, dice.random()
    above = bisect.bisect(shares, share)
    between = (share - shares[above - 1]) / (shares[above] - shares[above - 1])
    return values[above - 1] + between * (values[above] - values[above - 1])


def _offsets(row: dict[str, str], share: float, dice: random.Random) -> Iterator[float]:
    """Gaps of the client's own shape, stretched to fill the window, of which `share` are kept."""
    shape = float(row["shape"])
    count = int(float(row["rate"]) * WINDOW_SECONDS + dice.random())
    if row["family"] == "Gamma":
        gaps = [dice.gammavariate(shape, 1) for _ in range(count + 1)]
    else:
        gaps = [dice.weibullvariate(1, shape) for _ in range(count + 1)]
    elapsed, total = 0.0, math.fsum(gaps) or 1
    for gap in gaps[:-1]:
        elapsed += gap
        if dice.random() < share:
            yield WINDOW_SECONDS * elapsed / total


WORKLOADS = {
    "Chat": Workload(_recorded("azure-2023/AzureLLMInferenceTrace_conv.csv", 8)),
    "Day": Workload(_drawn("m-large", (32, 36), 0.08, 4)),
    "Reason": Workload(_drawn("deepseek-r1", (7, 11), 0.3, 1)),
    "Long": Workload(
        _recorded("mooncake/conversation_trace.jsonl", 1),
        Target(first_token_seconds=5, per_token_seconds=0.1),
    ),
    "Burst": Workload(_recorded("azure-2023/AzureLLMInferenceTrace_code.csv", 3)),
}
TYPICAL = ("Chat", "Day", "Reason")


@cache
def arrivals_of(folder: Path, name: str, half: str, seed: int) -> list[Arrival]:
    return WORKLOADS[name].make(folder, HALVES.index(half), seed)
