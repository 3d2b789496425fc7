"""The options that commands share, spelt as kubectl spells them."""

from enum import StrEnum
from typing import Annotated

import typer


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="Defaults to the context's namespace.")
]
Everywhere = Annotated[bool, typer.Option("--all-namespaces", "-A", help="In every namespace.")]
Context = Annotated[str | None, typer.Option(help="The kubeconfig's context to use.")]
Kubeconfig = Annotated[str | None, typer.Option(help="Defaults to $KUBECONFIG, or ~/.kube/config.")]
Output = Annotated[Format, typer.Option("--output", "-o", help="What to print.")]
Timeout = Annotated[int, typer.Option(min=0, metavar="SECONDS", help="How long to wait.")]
