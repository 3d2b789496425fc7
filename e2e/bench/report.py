"""The saved figures as Markdown and pictures, and their copy in the manual."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from e2e.bench import plots, results
from e2e.bench.goals import GOALS, Goal
from e2e.bench.results import FOLDER, Row, number
from e2e.cluster.cache import PROJECT
from e2e.cluster.errors import ClusterError

PAGE = PROJECT / "docs/performance.md"
BEGIN, END = "<!-- figures: begin -->\n", "<!-- figures: end -->\n"
TITLES = {
    "leaving": "Scaling down",
    "resizing": "Resizing in place",
    "step": "A step in the load",
    "trace": "A bursty trace",
    "outside": "AIPerf through a scale cycle",
    "sidecar": "The sidecar's cost",
    "operator": "The operator's cost",
}


def write() -> str:
    rows = results.load()
    if not rows:
        raise ClusterError(f"{FOLDER} holds no results: measure a row first")
    (FOLDER / "images").mkdir(exist_ok=True)
    pictures = [
        f"![The {path.stem} figures of the tables below](images/{path.name})"
        for path in plots.draw(rows, FOLDER / "images")
    ]
    text = "\n\n".join([*pictures, tables(rows)]) + "\n"
    (FOLDER / "results.md").write_text(text)
    return text


def publish(text: str) -> None:
    before, _, rest = PAGE.read_text().partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise ClusterError(f"{PAGE} lacks {BEGIN.strip()} or {END.strip()}")
    PAGE.write_text(f"{before}{BEGIN}\n{text}\n{END}{after}")
    shutil.copytree(FOLDER / "images", PAGE.parent / "images", dirs_exist_ok=True)


def tables(rows: Mapping[str, Row]) -> str:
    return "\n\n".join(_section(name, rows[name]) for name in GOALS if name in rows)


def _section(name: str, row: Row) -> str:
    figures = (
        (measure, *(_cell(row.values(contender, measure)) for contender in row.contenders))
        for measure in row.measures
    )
    return "\n\n".join(
        (
            f"### {TITLES[name]}",
            f"Repeats: {len(row.repeats)}, on {row.cores} cores, {row.measured:%Y-%m-%d}.",
            _table(("", *row.contenders), figures),
            _table(("Goal", "Measured", "Bound", "Met"), map(_verdict, GOALS[name](row))),
        )
    )


def _cell(values: Sequence[float]) -> str:
    if not values:
        return ""
    least, middle, most = map(number, (min(values), median(values), max(values)))
    return middle if least == most else f"{middle} ({least} to {most})"


def _verdict(goal: Goal) -> tuple[str, ...]:
    bound = f"{goal.relation} {number(goal.bound)}" + (f" ({goal.basis})" if goal.basis else "")
    return goal.what, number(goal.value), bound, "yes" if goal.met else "**no**"


def _table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *lines))
