"""`sim-gpu hold <uuid> <MiB>`: play a process that keeps memory on a device."""

import argparse
import signal
import sys

from e2e.sim.gpu.memory import CudaError, allocate


def main() -> None:
    parser = argparse.ArgumentParser(prog="sim-gpu")
    commands = parser.add_subparsers(required=True, dest="command")
    hold = commands.add_parser("hold", help="hold device memory until ended by a signal")
    hold.add_argument("uuid")
    hold.add_argument("mib", type=int)
    args = parser.parse_args()
    if args.mib <= 0:
        parser.error("mib must be positive")

    # As a container's first process it would otherwise ignore SIGTERM.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        allocate(args.uuid, args.mib)
    except CudaError as error:
        sys.exit(str(error))
    print(f"holding {args.mib} MiB on {args.uuid}", flush=True)
    signal.pause()
