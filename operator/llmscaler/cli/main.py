"""The `llmscaler` command. Each subcommand imports only what it needs: sidecars must start fast."""

from pathlib import Path
from typing import Annotated

import typer

from llmscaler.cli.options import Context, Everywhere, Kubeconfig, Namespace, Timeout
from llmscaler.cli.running import as_service, on_cluster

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
    as_service(lambda: main(settings))


@app.command()
def sidecar() -> None:
    """Proxy, drain and resize the engine beside it. The operator configures this."""
    from llmscaler.sidecar.main import main

    as_service(main)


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

    as_service(lambda: main(pod_uid, public_key, kubelet_socket))


@app.command()
def crd() -> None:
    """Print the CustomResourceDefinition."""
    from llmscaler.api.crd import render

    typer.echo(render(), nl=False)


@app.command()
def cleanup(
    namespace: Namespace = None,
    everywhere: Everywhere = False,
    after_operator: Annotated[
        str | None,
        typer.Option(metavar="NAMESPACE", help="First wait until no operator runs there."),
    ] = None,
    release: Annotated[
        str | None, typer.Option(help="Wait only for the operator of this Helm release.")
    ] = None,
    timeout: Timeout = 120,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Remove our finalizers and taints, once the operator is gone. Models go on serving."""
    from llmscaler.cli.cleanup import cleanup

    on_cluster(
        kubeconfig,
        context,
        lambda kube: cleanup(
            kube,
            None if everywhere else namespace or kube.namespace,
            typer.echo,
            after_operator,
            release,
            timeout,
        ),
    )
