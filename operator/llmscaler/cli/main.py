"""The `llmscaler` command. Each subcommand imports only what it needs: sidecars must start fast."""

import logging
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer(
    help="Scales LLM deployments on Kubernetes without losing a request.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
def operator(
    config: Annotated[
        Path,
        typer.Option(exists=True, dir_okay=False, help="The settings, as the chart writes them."),
    ],
) -> None:
    """Reconcile LLMDeployments."""
    from llmscaler.controller.main import main
    from llmscaler.controller.settings import Settings, SettingsError

    try:
        settings = Settings.load(config)
    except SettingsError as error:
        raise typer.BadParameter(str(error), param_hint="--config") from error
    _run(main(settings))


@app.command()
def sidecar() -> None:
    """Proxy, drain and resize the engine beside it. The operator configures this."""
    from llmscaler.sidecar.main import main

    _run(main())


@app.command()
def activator() -> None:
    """Hold requests while a model sleeps. The operator configures this."""
    sidecar()


@app.command()
def node_agent(
    pod_uid: Annotated[str, typer.Option(envvar="POD_UID", help="Commands must name this UID.")],
    public_key: Annotated[Path, typer.Option(help="The operator's public key.")],
    kubelet_socket: Annotated[
        str, typer.Option(help="The kubelet's pod-resources socket.")
    ] = "/var/lib/kubelet/pod-resources/kubelet.sock",
) -> None:
    """Report which GPUs each pod on this node has, and what is on them."""
    from llmscaler.node_agent.main import main

    _run(main(pod_uid, public_key, kubelet_socket))


@app.command()
def crd() -> None:
    """Print the CustomResourceDefinition."""
    from llmscaler.api.crd import render

    typer.echo(render(), nl=False)


def _run(main: Coroutine[Any, Any, None]) -> None:
    import uvloop

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("httpx").setLevel(logging.WARNING)
    uvloop.run(main)
