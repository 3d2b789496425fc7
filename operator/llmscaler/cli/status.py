"""`llmscaler status`: once, or as it changes."""

import asyncio
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.cli import lookup, screen
from llmscaler.cli.board import board
from llmscaler.cli.errors import CommandError
from llmscaler.cli.options import Format
from llmscaler.cli.survey import DeploymentView, survey
from llmscaler.kube.client import Kube, KubeError

POLL_SECONDS = 1


async def show(kube: Kube, name: str | None, everywhere: bool, output: Format) -> None:
    views = await _first_look(kube, name, everywhere)
    if output is Format.JSON:
        screen.show_json(_as_json(views))
    else:
        screen.show(_as_text(views, kube, everywhere))


async def watch(kube: Kube, name: str | None, everywhere: bool, output: Format) -> None:
    looks, console = _looks(kube, name, everywhere), screen.console()
    if output is Format.TEXT and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            async for views, warning in looks:
                content = _as_text(views, kube, everywhere)
                live.update(Group(content, Text(warning, "yellow")), refresh=True)
        return
    shown = None
    async for views, warning in looks:
        if warning:
            screen.warn(warning)
        elif views != shown:
            shown = views
            if output is Format.JSON:
                screen.show_json(_as_json(views), one_line=True)
            else:
                now = f"--- {datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
                screen.show(Group(now, _as_text(views, kube, everywhere)))


async def _first_look(kube: Kube, name: str | None, everywhere: bool) -> list[DeploymentView]:
    views = await survey(kube, name, everywhere)
    if name and not views:
        if everywhere:
            raise CommandError(f"no namespace has an {names.KIND} {name}")
        await lookup.deployment(kube, name)
    return views


async def _looks(
    kube: Kube, name: str | None, everywhere: bool
) -> AsyncIterator[tuple[list[DeploymentView], str]]:
    """Only the first look may fail: a watch must outlast an API server's restart."""
    views, warning = await _first_look(kube, name, everywhere), ""
    while True:
        yield views, warning
        await asyncio.sleep(POLL_SECONDS)
        try:
            views, warning = await survey(kube, name, everywhere), ""
        except KubeError as error:
            warning = f"this is out of date: {error}"


def _as_json(views: list[DeploymentView]) -> Json:
    return {"items": [each.model_dump(mode="json") for each in views]}


def _as_text(views: list[DeploymentView], kube: Kube, everywhere: bool) -> RenderableType:
    where = "any namespace" if everywhere else f"namespace {kube.namespace}"
    return board(views) if views else f"There is no {names.KIND} in {where}."
