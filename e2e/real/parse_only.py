"""Runs in the image: a `vllm serve ...` command that prints its options instead of serving."""

import json
import sys
from argparse import Namespace

from vllm.entrypoints.cli import main, serve  # type: ignore[import-not-found]


def print_options(options: Namespace) -> None:
    print(json.dumps(vars(options), default=lambda value: getattr(value, "__dict__", str(value))))


if __name__ == "__main__":
    serve.ServeSubcommand.cmd = staticmethod(print_options)
    del sys.argv[0]
    main.main()
