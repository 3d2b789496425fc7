"""The saved figures as Markdown and pictures, and their copy in the manual."""

import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

from e2e.bench import plots, results
from e2e.bench.goals import GOALS, Goal
from e2e.bench.results import FOLDER, Row, number
from e2e.cluster.cache import PROJECT
from e2e.cluster.errors import ClusterError

PAGE = PROJECT / "docs/development/benchmarks.md"
BEGIN, END = "<!-- figures: begin -->\n", "<!-- figures: end -->\n"
TITLES = {
    "leaving": "Scaling down",
    "resizing": "Resizing in place",
    "step": "A step in the load",
    "trace": "A bursty trace",
    "outside": "AIPerf through a scale cycle",
    "sidecar": "The sidecar's cost",
    "balancer": "The balancer",
    "idle": "An idle pod behind a balancer",
    "moving": "Moving replies",
    "prefixes": "Prefix cache hits on real vLLM",
    "operator": "The operator's cost",
}
# The other rows' measures are saved under readable names already.
LABELS = {
    "chunks_per_s": "chunks per second",
    "first_byte_p50_ms": "ms to first byte, median",
    "first_byte_p99_ms": "ms to first byte, p99",
    "new_connection_p50_ms": "ms to first byte, new connection",
    "added_p50_ms": "ms added to first byte",
    "broken": "broken responses",
    "cpu_us_per_chunk": "CPU µs per chunk",
    "memory_mib": "peak MiB",
    "start_s": "seconds to start",
    "cold_start_s": "seconds to start",
    "cold_start_cpu_s": "CPU seconds to start",
    "steady_cores": "cores at rest",
    "writes_at_rest": "writes at rest",
    "reports_per_s": "load reports per second",
    "reaction_p50_s": "seconds to react, median",
    "reaction_p99_s": "seconds to react, p99",
    "peak_rss_mib": "peak MiB",
}
# The manual omits these, which follow from other measures or only describe the load.
DETAILS = ("added_p50_ms", "reports_per_s")
# The manual gives a range only if a repeat is further than this share from the median.
NOTABLE_SPREAD = 0.1
_KEY = re.compile(rf"^({'|'.join(LABELS)})(?:_(\d+))?\b")


def write() -> str:
    rows = results.load()
    if not rows:
        raise ClusterError(f"{FOLDER} holds no results: measure a row first")
    (FOLDER / "images").mkdir(exist_ok=True)
    text = _report(plots.draw(rows, FOLDER / "images"), tables(rows))
    (FOLDER / "results.md").write_text(text)
    return text


def publish() -> None:
    """The manual is brief: it leaves out details, narrow ranges and the goals that are met."""
    pictures = sorted((FOLDER / "images").glob("*.png"), reverse=True)
    text = _report(pictures, tables(results.load(), brief=True))
    before, _, rest = PAGE.read_text().partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise ClusterError(f"{PAGE} lacks {BEGIN.strip()} or {END.strip()}")
    PAGE.write_text(f"{before}{BEGIN}\n{text}\n{END}{after}")
    shutil.copytree(FOLDER / "images", PAGE.parent / "images", dirs_exist_ok=True)


def tables(rows: Mapping[str, Row], *, brief: bool = False) -> str:
    return "\n\n".join(_section(name, rows[name], brief) for name in GOALS if name in rows)


def _report(pictures: Iterable[Path], body: str) -> str:
    links = (f"![The {p.stem} figures of the tables below](images/{p.name})" for p in pictures)
    return "\n\n".join([*links, body]) + "\n"


def _section(name: str, row: Row, brief: bool) -> str:
    figures = (
        (_label(measure), *(_cell(row.values(who, measure), brief) for who in row.contenders))
        for measure in row.measures
        if not (brief and measure.startswith(DETAILS))
    )
    parts = [
        f"### {TITLES[name]}",
        f"Repeats: {len(row.repeats)}, on {row.cores} cores, {row.measured:%Y-%m-%d}.",
        table(("", *row.contenders), figures),
    ]
    if goals := [goal for goal in GOALS[name](row) if not (brief and goal.met)]:
        parts.append(table(("Goal", "Measured", "Bound", "Met"), map(_verdict, goals)))
    return "\n\n".join(parts)


def _label(measure: str) -> str:
    """The sidecar's keys end in their number of streams."""
    return _KEY.sub(lambda m: LABELS[m[1]] + (f", {m[2]} streams" if m[2] else ""), measure)


def _cell(values: Sequence[float], brief: bool) -> str:
    if not values:
        return ""
    centre = median(values)
    least, middle, most = map(number, (min(values), centre, max(values)))
    narrow = all(abs(value - centre) <= NOTABLE_SPREAD * abs(centre) for value in values)
    return middle if least == most or (brief and narrow) else f"{middle} ({least} to {most})"


def _verdict(goal: Goal) -> tuple[str, ...]:
    bound = f"{goal.relation} {number(goal.bound)}" + (f" ({goal.basis})" if goal.basis else "")
    return _label(goal.what), number(goal.value), bound, "yes" if goal.met else "**no**"


def table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *lines))
