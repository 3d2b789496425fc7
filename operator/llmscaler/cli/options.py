"""The options that commands share, spelt as kubectl spells them."""

from enum import StrEnum
from pathlib import Path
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
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until it is ready.")]
Name = Annotated[str, typer.Argument(help="An LLMDeployment.")]

Config = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        help="The operator's settings, as the chart writes them. Other flags override it.",
    ),
]
Image = Annotated[
    str | None, typer.Option(help="The sidecar's image. Defaults to llmscaler:<this version>.")
]
EngineImage = Annotated[str | None, typer.Option(help="The vLLM image, where a spec names none.")]
