"""Output that is styled on a terminal and plain in a pipe."""

import json
import sys
from datetime import UTC, datetime

import typer
from rich.console import Console, RenderableType
from rich.table import Table

# Nothing wraps in a pipe, so that a line can be found with grep.
PIPE_WIDTH = 4096


def console() -> Console:
    # Messages come from the cluster, and may hold brackets and colons.
    width = None if sys.stdout.isatty() else PIPE_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def show(content: RenderableType) -> None:
    screen = console()
    with screen.capture() as captured:
        screen.print(content)
    typer.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def show_json(value: object, *, one_line: bool = False) -> None:
    typer.echo(json.dumps(value, indent=None if one_line else 2))


def warn(message: str) -> None:
    typer.echo(f"warning: {message}", err=True)


def table(*, header: bool = False) -> Table:
    return Table(box=None, pad_edge=False, header_style="dim", show_header=header)


def ago(time: datetime) -> str:
    return _span((datetime.now(UTC) - time).total_seconds())


def due(time: datetime) -> str:
    seconds = (time - datetime.now(UTC)).total_seconds()
    return f"in {_span(seconds)}" if seconds >= 0 else f"{_span(-seconds)} ago"


def _span(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{int(seconds // size)}{unit}"
    return f"{max(int(seconds), 0)}s"
