"""python -m tests.simulation [COUNT] [--seed SEED]"""

import argparse
import os
import secrets
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import islice

from tests.simulation.run import run
from tests.simulation.search import search
from tests.simulation.sweep import STORIES, crashes_in

BATCH = 250


def sweep(name, most):
    return sum(map(run, islice(crashes_in(STORIES[name]), most)), Counter())


def main():
    parser = argparse.ArgumentParser(description="Runs the operator against a modelled cluster.")
    parser.add_argument("count", type=int, nargs="?", default=10_000, help="random histories")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9), help="replays a run")
    options = parser.parse_args()
    if options.count < 1:
        parser.error("count must be at least 1")
    print(f"seed {options.seed} (--seed replays it)", flush=True)

    # On Linux, `taskset` can leave it fewer than the machine has.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    counts, began = Counter(), time.monotonic()
    with ProcessPoolExecutor(cores) as pool:
        jobs = [pool.submit(sweep, name, options.count) for name in STORIES]
        jobs += [
            pool.submit(search, min(BATCH, options.count - done), options.seed + done)
            for done in range(0, options.count, BATCH)
        ]
        try:
            for job in as_completed(jobs):
                counts += job.result()
                print(
                    f"{counts['histories']} histories, {time.monotonic() - began:.0f} s", flush=True
                )
        finally:
            pool.shutdown(cancel_futures=True)
    for name, count in sorted(counts.items()):
        print(f"{count:>12,}  {name}")


if __name__ == "__main__":
    main()
