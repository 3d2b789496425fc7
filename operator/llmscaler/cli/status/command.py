"""Shows the status once, or as it changes."""

import asyncio
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.cli import lookup, output
from llmscaler.cli.options import Format
from llmscaler.cli.runner import CommandError
from llmscaler.cli.status.fetch import DeploymentView, fetch_views
from llmscaler.cli.status.view import draw
from llmscaler.kube.client import Kube, KubeError

POLL_SECONDS = 1


async def show(kube: Kube, name: str | None, everywhere: bool, output_format: Format) -> None:
    views = await _first_fetch(kube, name, everywhere)
    if output_format is Format.JSON:
        output.show_json(_as_json(views))
    else:
        output.show(_as_text(views, kube, everywhere))


async def watch(kube: Kube, name: str | None, everywhere: bool, output_format: Format) -> None:
    updates, console = _poll(kube, name, everywhere), output.console()
    if output_format is Format.TEXT and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            async for views, warning in updates:
                content = _as_text(views, kube, everywhere)
                live.update(Group(content, Text(warning, "yellow")), refresh=True)
        return
    shown = None
    async for views, warning in updates:
        if warning:
            output.warn(warning)
        elif views != shown:
            shown = views
            if output_format is Format.JSON:
                output.show_json(_as_json(views), one_line=True)
            else:
                now = f"--- {datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
                output.show(Group(now, _as_text(views, kube, everywhere)))


async def _first_fetch(kube: Kube, name: str | None, everywhere: bool) -> list[DeploymentView]:
    views = await fetch_views(kube, name, everywhere)
    if name and not views:
        if everywhere:
            raise CommandError(f"no namespace has an {names.KIND} {name}")
        await lookup.deployment(kube, name)
    return views


async def _poll(
    kube: Kube, name: str | None, everywhere: bool
) -> AsyncIterator[tuple[list[DeploymentView], str]]:
    """Only the first fetch may fail: a watch must outlast an API server's restart."""
    views, warning = await _first_fetch(kube, name, everywhere), ""
    while True:
        yield views, warning
        await asyncio.sleep(POLL_SECONDS)
        try:
            views, warning = await fetch_views(kube, name, everywhere), ""
        except KubeError as error:
            warning = f"this is out of date: {error}"


def _as_json(views: list[DeploymentView]) -> Json:
    return {"items": [each.model_dump(mode="json") for each in views]}


def _as_text(views: list[DeploymentView], kube: Kube, everywhere: bool) -> RenderableType:
    where = "any namespace" if everywhere else f"namespace {kube.namespace}"
    return draw(views) if views else f"There is no {names.KIND} in {where}."
