"""The commands that run until they are stopped."""

from pathlib import Path
from typing import Annotated

import typer

from llmscaler.cli.options import Config, Context, EngineImage, Image, Kubeconfig
from llmscaler.cli.runner import CommandError, as_service, reporting

app = typer.Typer()
process = app.command(rich_help_panel="Processes")


@process
def operator(
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace", "-n", help="Where its Lease and key are kept. Defaults to llmscaler."
        ),
    ] = None,
    watch_namespace: Annotated[
        str | None, typer.Option(help="Serve only the LLMDeployments of this namespace.")
    ] = None,
    image: Image = None,
    engine_image: EngineImage = None,
    config: Config = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Reconcile LLMDeployments. It must be able to reach pods by their addresses."""
    from llmscaler.cli import local
    from llmscaler.controller.main import main
    from llmscaler.kube.client import KubeError
    from llmscaler.kube.kubeconfig import Access

    access = Access(kubeconfig, context)

    async def run() -> None:
        settings = local.settings(
            config, image, engine_image, namespace=namespace, watch_namespace=watch_namespace
        )
        if not access.in_cluster:
            await local.check_cluster(access, settings)
        await main(settings, access)

    with reporting(CommandError, KubeError):
        as_service(run)


@process
def sidecar() -> None:
    """Proxy, drain and resize the engine beside it. The operator configures this."""
    from llmscaler.sidecar.main import main

    as_service(main)


@process
def activator() -> None:
    """Hold requests while a model sleeps. The operator configures this."""
    sidecar()


@process
def balancer() -> None:
    """Queue requests until an engine has room. The operator configures this."""
    sidecar()


@process
def node_agent(
    pod_uid: Annotated[str, typer.Option(envvar="POD_UID", help="Commands must name this UID.")],
    public_key: Annotated[Path, typer.Option(help="The operator's public key.")],
    kubelet_socket: Annotated[
        str, typer.Option(help="The kubelet's pod-resources socket.")
    ] = "/var/lib/kubelet/pod-resources/kubelet.sock",
    idle_mib: Annotated[int, typer.Option(min=0, help="The most that an idle GPU reads.")] = 256,
) -> None:
    """Report which GPUs each pod on this node has, and what is on them."""
    from llmscaler.node_agent.main import main

    as_service(lambda: main(pod_uid, public_key, kubelet_socket, idle_mib))
