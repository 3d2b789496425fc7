"""Load, size and latency over time."""

import math
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from llmscaler.simulator.replay import Result, percentile

POINTS = 200


def draw(result: Result, path: Path) -> None:
    width = math.ceil(len(result.held) / POINTS)
    waits: dict[int, list[float]] = defaultdict(list)
    for request in result.requests:
        waits[int(request.arrived // width)].append(request.first_token - request.arrived)
    bins = range(max(waits) + 1)
    minutes = [each * width / 60 for each in bins]
    figure = Figure(figsize=(9, 7), layout="constrained")
    load, size, latency = (figure.add_subplot(3, 1, row) for row in (1, 2, 3))
    load.plot(minutes, [len(waits[each]) / width for each in bins])
    load.set(ylabel="requests a second", title=f"Simulated: {result.attainment:.1%} on time")
    for label, counts in (("holding GPUs", result.held), ("serving", result.serving)):
        size.plot([second / 60 for second in range(len(counts))], counts, label=label)
    size.set(ylabel="replicas")
    for percent in (50, 95, 99):
        values = [percentile(sorted(waits[each]), percent) or math.nan for each in bins]
        latency.plot(minutes, values, label=f"p{percent}")
    latency.set(ylabel="seconds to first token", xlabel="minutes")
    for axes in (load, size, latency):
        axes.set_xlim(0, len(result.held) / 60)
        axes.set_ylim(bottom=0)
    size.legend()
    latency.legend()
    figure.savefig(path)
