"""`sim-gpu`: play the other things on a GPU node."""

import argparse
import signal
import sys
import time

from e2e.sim.gpu.memory import CudaError, allocate, inherit


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="sim-gpu")
    commands = parser.add_subparsers(required=True, dest="command")
    hold = commands.add_parser("hold", help="hold device memory until ended by a signal")
    hold.add_argument("uuid")
    hold.add_argument("mib", type=int)
    keep = commands.add_parser("inherit", help="keep a process's memory for a while after it dies")
    keep.add_argument("uuid")
    keep.add_argument("seconds", type=float)
    export = commands.add_parser("export", help="serve the node's GPUs as dcgm-exporter does")
    export.add_argument("node")
    args = parser.parse_args()
    if args.command == "hold" and args.mib <= 0:
        parser.error("mib must be positive")
    return args


def main() -> None:
    args = parse_arguments()
    # As a container's first process it would otherwise ignore SIGTERM.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        if args.command == "hold":
            allocate(args.uuid, args.mib)
            print(f"holding {args.mib} MiB on {args.uuid}", flush=True)
            signal.pause()
        elif args.command == "inherit":
            print(f"holding {inherit(args.uuid)} MiB on {args.uuid}", flush=True)
            time.sleep(args.seconds)
        else:
            from e2e.sim.gpu.exporter import serve

            serve(args.node)
    except CudaError as error:
        sys.exit(str(error))
