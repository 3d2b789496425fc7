"""The `llmscaler` command, which is also `kubectl llm`.

Each subcommand imports what it needs only when it runs: sidecars must start fast.
"""

from typing import Annotated

import typer

from llmscaler.cli import commands, processes

app = typer.Typer(
    help="Scales LLM deployments on Kubernetes without losing a request.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(commands.app)
app.add_typer(processes.app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(version("llmscaler"))
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass
