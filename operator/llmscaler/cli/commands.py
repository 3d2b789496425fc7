"""The commands that people type: their flags, and where the work is done."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from llmscaler.cli.options import (
    Config,
    Context,
    EngineImage,
    Everywhere,
    Format,
    Image,
    Kubeconfig,
    Name,
    Namespace,
    Output,
    Timeout,
    Wait,
)
from llmscaler.cli.runner import CommandError, on_cluster, reporting

app = typer.Typer()

# As long as an engine may take to load.
WAIT_SECONDS = 1800


class ManifestFormat(StrEnum):
    YAML = "yaml"
    JSON = "json"


@app.command()
def status(
    name: Annotated[str | None, typer.Argument(help="One LLMDeployment, or all.")] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Follow it until Ctrl-C.")] = False,
    namespace: Namespace = None,
    everywhere: Everywhere = False,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show engines, pods, requests in flight, GPUs and the latest decisions."""
    from llmscaler.cli.status import command

    show = command.watch if watch else command.show
    on_cluster(kubeconfig, context, namespace, lambda kube: show(kube, name, everywhere, output))


@app.command()
def explain(
    pod: Annotated[str, typer.Argument(help="A pod of an LLMDeployment.")],
    namespace: Namespace = None,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Say what a pod is waiting for, until when, and what can be done."""
    from llmscaler.cli.explain import explain

    on_cluster(kubeconfig, context, namespace, lambda kube: explain(kube, pod, output))


@app.command()
def scale(
    name: Name,
    replicas: Annotated[int, typer.Argument(min=0, help="The size, in ranks.")],
    wait: Wait = False,
    timeout: Timeout = WAIT_SECONDS,
    namespace: Namespace = None,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Set the size."""
    from llmscaler.cli.scale import SpecChange

    seconds = timeout if wait else None
    on_cluster(
        kubeconfig,
        context,
        namespace,
        lambda kube: SpecChange(kube, name, seconds, output).scale(replicas),
    )


def _finite(value: float) -> float:
    if math.isnan(value):
        raise typer.BadParameter("it is not a number")
    return value


def _number(meaning: str, least: float, most: float) -> Any:
    return typer.Option(min=least, max=most, callback=_finite, help=meaning)


@app.command()
def simulate(
    manifest: Annotated[str, typer.Argument(help="A file with one LLMDeployment, or -.")],
    trace: Annotated[Path, typer.Option(help="Azure's CSV, or Mooncake's JSON lines.")],
    scale: Annotated[float, _number("Copies of each request.", 0.001, 10_000)] = 1,
    start_seconds: Annotated[float, _number("How long a replica takes to start.", 0, 3600)] = 120,
    step_ms: Annotated[float, _number("The engine's shortest step.", 0.1, 1000)] = 12.6,
    request_us: Annotated[float, _number("What each request adds to a step.", 0, 100_000)] = 67,
    prefill_us: Annotated[float, _number("What each token of a prompt takes.", 0, 100_000)] = 76,
    kv_tokens: Annotated[int, typer.Option(min=1, help="A replica's KV cache.")] = 450_000,
    seed: Annotated[int, typer.Option(help="For the copies' jitter and a Service's choices.")] = 0,
    plot: Annotated[Path | None, typer.Option(help="Draw load, size and latency here.")] = None,
    output: Output = Format.TEXT,
) -> None:
    """Replay a trace against a manifest, with no cluster. The engine is a 70B model on 4 H100s."""
    from llmscaler.cli.simulate import Options, simulate
    from llmscaler.simulator.engine import Profile

    profile = Profile(
        step_seconds=step_ms / 1e3,
        request_seconds=request_us / 1e6,
        prefill_seconds=prefill_us / 1e6,
        kv_tokens=kv_tokens,
    )
    with reporting(CommandError):
        simulate(manifest, trace, Options(scale, start_seconds, seed, profile, plot, output))


@app.command()
def restart(
    name: Name,
    wait: Wait = False,
    timeout: Timeout = WAIT_SECONDS,
    namespace: Namespace = None,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Replace every pod, losing no request. New pods get today's sidecar and default image."""
    from llmscaler.cli.scale import SpecChange

    seconds = timeout if wait else None
    on_cluster(
        kubeconfig,
        context,
        namespace,
        lambda kube: SpecChange(kube, name, seconds, output).restart(),
    )


@app.command()
def history(
    name: Name,
    revision: Annotated[int | None, typer.Option(min=1, help="Print this one's spec.")] = None,
    namespace: Namespace = None,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """List the revisions that have served."""
    from llmscaler.cli.history import history

    on_cluster(kubeconfig, context, namespace, lambda kube: history(kube, name, revision, output))


@app.command()
def undo(
    name: Name,
    to_revision: Annotated[
        int, typer.Option(min=0, help="Defaults to the last other one that has served.")
    ] = 0,
    wait: Wait = False,
    timeout: Timeout = WAIT_SECONDS,
    namespace: Namespace = None,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Go back to an earlier revision. The size stays as it is."""
    from llmscaler.cli.scale import SpecChange

    seconds = timeout if wait else None
    on_cluster(
        kubeconfig,
        context,
        namespace,
        lambda kube: SpecChange(kube, name, seconds, output).undo(to_revision),
    )


@app.command()
def logs(
    name: Name,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Also pods to come.")] = False,
    previous: Annotated[
        bool, typer.Option("--previous", "-p", help="Only the runs that have ended.")
    ] = False,
    tail: Annotated[int, typer.Option(min=-1, help="Lines of each run; -1 is all.")] = -1,
    container: Annotated[
        str, typer.Option("--container", "-c", help="Or sidecar, balancer or activator.")
    ] = "engine",
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print the logs of all engines, with the last run of any that has crashed."""
    from llmscaler.cli.logs import Logs

    on_cluster(
        kubeconfig,
        context,
        namespace,
        lambda kube: Logs(kube, container, tail, previous).show(name, follow=follow),
    )


@app.command()
def render(
    files: Annotated[list[str], typer.Argument(help="YAML or JSON; - is standard input.")],
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="For a manifest that names none.")
    ] = "default",
    output: Annotated[
        ManifestFormat, typer.Option("--output", "-o", help="What to print.")
    ] = ManifestFormat.YAML,
    image: Image = None,
    engine_image: EngineImage = None,
    config: Config = None,
) -> None:
    """Check LLMDeployments and print the objects that they would yield. Needs no cluster."""
    from llmscaler.cli import local
    from llmscaler.cli.render.command import render

    with reporting(CommandError):
        settings = local.settings(config, image, engine_image).pods
        render(files, namespace, settings, as_json=output is ManifestFormat.JSON)


@app.command()
def doctor(
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="The operator's. Searched for if unset.")
    ] = None,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Check Kubernetes, the CRD, the operator, the GPU nodes, the metrics API and each spec."""
    from llmscaler.cli.doctor.command import doctor

    on_cluster(kubeconfig, context, namespace, lambda kube: doctor(kube, namespace, output))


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
        namespace,
        lambda kube: cleanup(kube, everywhere, after_operator, release, timeout),
    )


@app.command()
def crd(
    markdown: Annotated[bool, typer.Option("--markdown", help="As a field reference.")] = False,
) -> None:
    """Print the CustomResourceDefinition."""
    from llmscaler.api.crd import render
    from llmscaler.cli.reference import reference

    typer.echo(reference() if markdown else render(), nl=False)
