"""`python -m e2e.bench.rounds REPEATS ROW...`: measure rows here, saving after each."""

import asyncio
import importlib
import inspect
import logging
import sys
import time
from collections import defaultdict
from collections.abc import Sequence

from e2e.bench import results
from e2e.bench.results import Figures
from e2e.cluster.command import run_and_exit

log = logging.getLogger(__name__)

# They count, and time nothing.
ONCE = ("outside", "prefixes")


def run(rows: Sequence[str], repeats: int) -> int:
    """Round by round, so that a run that is cut off has some of every row."""
    done: dict[str, list[Figures]] = defaultdict(list)
    status = 0
    for number in range(1, repeats + 1):
        for row in rows:
            if len(done[row]) >= (1 if row in ONCE else repeats):
                continue
            began = time.monotonic()
            try:
                done[row] += _measure(row, repeats)
            except Exception:
                log.exception("%s, repeat %d failed", row, number)
                status = 1
            else:
                results.save(row, done[row])
                log.info("%s, repeat %d: %.0f s", row, number, time.monotonic() - began)
    return status


def _measure(row: str, repeats: int) -> list[Figures]:
    """One repeat, or all of them if they share a set-up."""
    module = importlib.import_module(f"e2e.bench.{row}")
    if hasattr(module, "measure_repeats"):
        return list(module.measure_repeats(repeats))
    measure = module.measure
    return [asyncio.run(measure()) if inspect.iscoroutinefunction(measure) else measure()]


if __name__ == "__main__":
    run_and_exit(lambda: run(sys.argv[2:], int(sys.argv[1])))
