"""Runs in the image, in place of `dynamo.vllm`, which needs a GPU: Dynamo's own mocker.

The mocker has no scale route. With the flags of an elastic engine it is given one, on Dynamo's
own system server, that places ranks in Ray.
"""

import argparse
import asyncio
import sys
from typing import Any

from dynamo.mocker import main as mocker  # type: ignore[import-not-found]


def add_routes(size: int, local_size: int) -> None:
    from ranks import Ranks  # type: ignore[import-not-found]

    ranks = Ranks(size, local_size)
    create_runtime = mocker.create_runtime

    async def scale(body: dict[str, int]) -> dict[str, object]:
        if "new_data_parallel_size" not in body:
            return {"status": "error", "message": "Missing required field: new_data_parallel_size"}
        await asyncio.to_thread(ranks.resize, body["new_data_parallel_size"])
        return {"status": "ok", **body}

    async def capacity(_: object) -> dict[str, object]:
        return {"status": "ok", **await asyncio.to_thread(ranks.capacity)}

    def create_runtime_with_routes(*args: object, **options: object) -> tuple[Any, Any]:
        runtime, loop = create_runtime(*args, **options)
        runtime.register_engine_route("control/scale_elastic_ep", scale)
        runtime.register_engine_route("control/ep_capacity", capacity)
        return runtime, loop

    mocker.create_runtime = create_runtime_with_routes


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data-parallel-size", type=int)
    parser.add_argument("--data-parallel-size-local", type=int)
    flags, _ = parser.parse_known_args()
    if flags.data_parallel_size:
        add_routes(flags.data_parallel_size, flags.data_parallel_size_local)
    sys.argv[1:] = [
        f"--model-path={flags.model}",
        f"--model-name={flags.model}",
        "--speedup-ratio=0.1",
    ]
    mocker.main()


if __name__ == "__main__":
    main()
