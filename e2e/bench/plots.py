"""Bars for the median, with whiskers for the range."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from e2e.bench import step, trace
from e2e.bench.contenders import OURS
from e2e.bench.results import Row, number

OUR_NAMES = (OURS, "operator")
OUR_COLOUR, OTHER_COLOUR = "#1a66c2", "#aab0b8"
COLUMNS = 2


class Panel(NamedTuple):
    row: str
    measure: str
    title: str


LOST = Panel("leaving", "requests lost, keep-alive", "Requests lost in a scale-down (keep-alive)")
HELD = Panel(
    "leaving",
    "seconds until the GPU is back, keep-alive",
    "Seconds until its GPU is back (keep-alive)",
)
FAILED = Panel("resizing", "requests failed", "Requests failed in a resize, 2 → 4 → 2")
STEP = Panel("step", step.SECONDS, "Seconds from a load step to the full size")
PICTURES = {
    "headline": (LOST, HELD, FAILED, STEP),
    "costs": (
        Panel("leaving", "GPU-seconds after the last reply, keep-alive", "GPU held idle (s)"),
        Panel("resizing", "seconds of pause, shrink", "Pause in a shrink (s)"),
        Panel("trace", "GPU-seconds", "Bursty trace: GPU-seconds"),
        Panel("trace", trace.LATE, f"Bursty trace: {trace.LATE}"),
        Panel("sidecar", "cpu_us_per_chunk_256", "CPU for each chunk, at 256 streams (µs)"),
        Panel("operator", "peak_rss_mib", "Peak memory (MiB)"),
    ),
}


def draw(rows: Mapping[str, Row], folder: Path) -> list[Path]:
    """The pictures that these rows give anything to show in."""
    drawn = []
    for name, panels in PICTURES.items():
        if present := [each for each in panels if each.row in rows]:
            drawn.append(folder / f"{name}.png")
            _picture(present, rows).savefig(drawn[-1], dpi=130)
    return drawn


def _picture(panels: Sequence[Panel], rows: Mapping[str, Row]) -> Figure:
    lines = -(-len(panels) // COLUMNS)
    figure = Figure(figsize=(11, 2.2 * lines + 0.3), layout="constrained")
    for place, panel in enumerate(panels, 1):
        _bars(figure.add_subplot(lines, COLUMNS, place), panel, rows[panel.row])
    note = "Lower is better. Median and range, with simulated GPUs and engines."
    figure.supxlabel(note, fontsize=9, color="dimgrey")
    return figure


def _bars(axes: Axes, panel: Panel, row: Row) -> None:
    names = [name for name in row.contenders if row.values(name, panel.measure)]
    for place, name in enumerate(names):
        values, middle = row.values(name, panel.measure), row.median(name, panel.measure)
        axes.barh(
            place,
            middle,
            xerr=[[middle - min(values)], [max(values) - middle]],
            color=OUR_COLOUR if name.startswith(OUR_NAMES) else OTHER_COLOUR,
            ecolor="dimgrey",
            height=0.6,
        )
        axes.text(max(values), place, f"  {number(middle)}", va="center")
    axes.set_title(panel.title, loc="left", fontsize=11, fontweight="bold")
    axes.set_yticks(range(len(names)), names)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
