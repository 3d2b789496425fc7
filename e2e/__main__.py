"""`python -m e2e`: start, use and remove the local cluster."""

import argparse

from e2e.cluster import lifecycle, session
from e2e.cluster.addresses import MAX_NODES
from e2e.cluster.command import run_and_exit
from e2e.cluster.interrupts import uninterrupted


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m e2e", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    up = actions.add_parser("up", help="start or update the cluster, and leave it running")
    run = actions.add_parser("run", help="run a command in the cluster, starting one if need be")
    actions.add_parser("down", help="remove the cluster")
    for action in (up, run):
        action.add_argument(
            "--nodes",
            type=int,
            choices=range(1, MAX_NODES + 1),
            default=1,
            metavar="N",
            help="how many nodes the cluster needs (default: 1)",
        )
    run.add_argument("command", nargs="+", metavar="COMMAND")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    if arguments.action == "run":
        return session.run_in_cluster(arguments.command, arguments.nodes)
    if arguments.action == "up":
        lifecycle.up(arguments.nodes)
    else:
        with uninterrupted():
            lifecycle.down()
    return 0


if __name__ == "__main__":
    run_and_exit(main)
