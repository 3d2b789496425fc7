"""`python -m e2e.bench.scaling TRACES`: sweep every contender, and report. It resumes."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from e2e.bench.results import FOLDER
from e2e.bench.scaling import report
from e2e.bench.scaling.sweep import GOALS, Sweep


def measure(sweeps: list[Sweep]) -> None:
    for sweep in sweeps:
        for goal in GOALS:
            sweep.cost_at(goal)
        print(f"{sweep.contender}, {sweep.workload}, {sweep.start_seconds} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m e2e.bench.scaling", description=__doc__)
    parser.add_argument("traces", type=Path, help="has azure-2023/, mooncake/ and servegen/")
    parser.add_argument("--seeds", type=int, default=3, help="for ours and the tuned HPA")
    options = parser.parse_args()
    for name in ("azure-2023", "mooncake", "servegen"):
        if not (options.traces / name).is_dir():
            parser.error(f"{options.traces} has no {name}/: see docs/development/scaling.md")
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    plan = report.Plan(options.traces, options.seeds)
    with ProcessPoolExecutor() as pool:
        list(pool.map(measure, plan.groups()))
    report.draw(plan, FOLDER / "scaling.png")
    (FOLDER / "scaling.md").write_text(text := report.tables(plan))
    print(text)


if __name__ == "__main__":
    main()
