"""Measure llmscaler beside what users run today. Figures of rows that are not named are kept."""

import argparse
import sys

from e2e.bench import outside, prefixes, report, rounds
from e2e.bench.goals import GOALS
from e2e.cluster.command import run_and_exit
from e2e.cluster.session import run_in_cluster

WITHOUT_CLUSTER = ("sidecar", "balancer", "operator")
NODES = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m e2e.bench", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(GOALS)} (default: all)")
    parser.add_argument(
        "--repeats", type=int, default=3, metavar="N", help="0 only reports (default: 3)"
    )
    parser.add_argument(
        "--publish", action="store_true", help="copy the report into docs/development/benchmarks.md"
    )
    arguments = parser.parse_args()
    if unknown := [row for row in arguments.rows if row not in GOALS]:
        parser.error(f"there is no row {unknown[0]}: choose from {', '.join(GOALS)}")
    if arguments.repeats < 0:
        parser.error("--repeats cannot be negative")
    return arguments


def measure(rows: list[str], repeats: int) -> int:
    # First, while no cluster of ours takes CPU from them.
    status = rounds.run([row for row in rows if row in WITHOUT_CLUSTER], repeats)
    if "outside" in rows:
        outside.install()
    if "prefixes" in rows:
        prefixes.install()
    if others := [row for row in rows if row not in WITHOUT_CLUSTER]:
        command = [sys.executable, "-m", "e2e.bench.rounds", str(repeats), *others]
        status = run_in_cluster(command, NODES) or status
    return status


def main() -> int:
    arguments = parse_arguments()
    rows = list(dict.fromkeys(arguments.rows or GOALS))
    status = measure(rows, arguments.repeats) if arguments.repeats else 0
    print(report.write())
    if arguments.publish:
        report.publish()
    return status


if __name__ == "__main__":
    run_and_exit(main)
