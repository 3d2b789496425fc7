"""Runs in the image, and prints the options in `vllm serve ...` or in a Dynamo worker's flags."""

import json
import sys
from argparse import Namespace

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli import main, serve
from vllm.utils.argparse_utils import FlexibleArgumentParser


def print_options(options: Namespace) -> None:
    print(json.dumps(vars(options), default=lambda value: getattr(value, "__dict__", str(value))))


if __name__ == "__main__":
    if sys.argv[1] == "vllm":
        serve.ServeSubcommand.cmd = staticmethod(print_options)
        del sys.argv[0]
        main.main()
    else:
        # The parser to which `dynamo.vllm` hands every flag that is not its own.
        print_options(AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args())
