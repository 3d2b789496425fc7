"""Runs under `e2e/in`: first the scenarios that can share the cluster, then the others in turn."""

import subprocess
import sys
from pathlib import Path

SIDE_BY_SIDE = 4


def main(suite: str) -> int:
    chosen = "core and " if suite == "core" else ""
    pytest = (sys.executable, "-m", "pytest", "--quiet", str(Path(__file__).parent))
    rounds = (
        ("-m", f"{chosen}not alone", f"--numprocesses={SIDE_BY_SIDE}", "--maxschedchunk=1"),
        ("-m", f"{chosen}alone"),
    )
    return max(abs(subprocess.call([*pytest, *options])) for options in rounds)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
