"""Runs inside a test pod: `python3 - NAME SIGNAL` signals that container's matching processes."""

import contextlib
import os
import sys
from pathlib import Path


def main(named: str, number: int) -> None:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (
                named.encode() in (folder / "cmdline").read_bytes()
                and int(folder.name) != os.getpid()
            ):
                found.append(int(folder.name))
    if not found:
        sys.exit(f"no process is named {named}")
    for pid in found:
        os.kill(pid, number)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
