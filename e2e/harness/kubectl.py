"""kubectl, for commands that run under `e2e/in`."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from typing import Any

from e2e.cluster.cache import KUBECONFIG

Json = dict[str, Any]

MAX_LINE_BYTES = 2**22


class KubectlError(Exception):
    """kubectl or Helm exited with an error."""


def require_test_cluster() -> None:
    """Scenarios taint and delete nodes, so they must never meet anyone's own cluster."""
    if os.environ.get("KUBECONFIG") != str(KUBECONFIG):
        raise KubectlError("this runs only in the local cluster: use its make target, or e2e/in")


async def kubectl(*arguments: str, stdin: str = "") -> str:
    return await tool("kubectl", *arguments, stdin=stdin)


async def tool(*command: str, stdin: str = "") -> str:
    require_test_cluster()
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe)
    try:
        output, errors = await process.communicate(stdin.encode())
    finally:
        await _end(process)
    if process.returncode:
        raise KubectlError(f"{' '.join(command)}: {errors.decode().strip()}")
    return output.decode()


async def watch(path: str) -> AsyncIterator[Json]:
    """Each change to the objects under an API path, starting with those that exist."""
    # With no version the API server waits for a fresh cache, which an idle etcd 3.4 never gives.
    process = await asyncio.create_subprocess_exec(
        *("kubectl", "get", "--raw", f"{path}?watch=true&resourceVersion=0&timeoutSeconds=3600"),
        stdout=asyncio.subprocess.PIPE,
        limit=MAX_LINE_BYTES,
    )
    assert process.stdout
    try:
        async for line in process.stdout:
            yield json.loads(line)
    finally:
        await _end(process)
    raise KubectlError(f"the watch on {path} ended")


async def _end(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        process.kill()
        await process.wait()
