"""`python -m e2e.bench.balancer.rounds PROGRAMS ROUTER [PART...]`: measure, and print JSON."""

import json
import resource
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from e2e.bench.balancer import cost, queueing
from e2e.bench.balancer.stage import Stage
from e2e.bench.results import Figures

PARTS = {"latency": queueing.latency, "backlog": queueing.backlog, "cost": cost.measure}


def main(programs: Path, router: Path, parts: list[str]) -> Figures:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    figures: Figures = defaultdict(dict)
    with tempfile.TemporaryDirectory() as folder:
        for part in parts or PARTS:
            for contender, values in PARTS[part](Stage(Path(folder), programs, router)).items():
                figures[contender] |= values
    return figures


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])))
