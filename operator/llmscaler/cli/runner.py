"""Runs a command's coroutine, and turns its failure into a message."""

import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from llmscaler.kube.client import Kube


class CommandError(Exception):
    """Printed as it is, with no traceback. The exit code is 1."""


@contextmanager
def reporting(*expected: type[Exception]) -> Iterator[None]:
    try:
        yield
    except expected as error:
        for line in str(error).splitlines():
            typer.echo(f"error: {line}", err=True)
        raise typer.Exit(1) from error


def on_cluster(
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None,
    work: Callable[["Kube"], Awaitable[None]],
) -> None:
    import asyncio

    from llmscaler.kube.client import Kube, KubeError
    from llmscaler.kube.kubeconfig import Access

    async def connected() -> None:
        async with Kube.connect(Access(kubeconfig, context, namespace)) as kube:
            await work(kube)

    with reporting(CommandError, KubeError):
        asyncio.run(connected())


def as_service(main: Callable[[], Coroutine[Any, Any, None]]) -> None:
    import uvloop

    from llmscaler.common import logs

    name = os.environ.get(logs.FORMAT_ENV) or "text"
    if name not in logs.FORMATS:
        raise typer.BadParameter(f"{name!r} is not json or text", param_hint=logs.FORMAT_ENV)
    logs.configure(logs.FORMATS[name])
    uvloop.run(main())
