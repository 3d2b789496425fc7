"""Removes what only a running operator would remove: its finalizers and its taints."""

import asyncio
import time
from datetime import UTC, datetime
from http import HTTPStatus

import typer

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.cli.runner import CommandError
from llmscaler.kube import device_taints
from llmscaler.kube.client import STRATEGIC, Kube, KubeError
from llmscaler.kube.kinds import ANY_PODS, DEPLOYMENTS, NODES, PODS
from llmscaler.kube.objects import has_ended
from llmscaler.state import leak_annotation
from llmscaler.state.parse import progress_of

POLL_SECONDS = 0.5
ATTEMPTS = 5


async def cleanup(
    kube: Kube, everywhere: bool, after_operator: str | None, release: str | None, seconds: int
) -> None:
    """Does all that it can before it reports what it could not."""
    namespace = None if everywhere else kube.namespace
    problems = []
    if after_operator and release and await _is_installed(kube, after_operator, release):
        typer.echo(f"release {release} is still installed, so there is nothing to clean up")
        return
    if after_operator:
        problems += await _await_operator(kube, after_operator, release, seconds)
    problems += await _free_pods(kube, namespace)
    problems += await _free_nodes(kube, namespace)
    if problems:
        raise CommandError("\n".join(problems))


async def _is_installed(kube: Kube, namespace: str, release: str) -> bool:
    """`helm template | kubectl apply` runs the hook for an uninstall at the install."""
    try:
        operator = await kube.get(DEPLOYMENTS, namespace, release)
    except KubeError:
        return False
    return "deletionTimestamp" not in operator["metadata"] and operator["spec"]["replicas"] > 0


async def _await_operator(
    kube: Kube, namespace: str, release: str | None, seconds: int
) -> list[str]:
    selector = f"{names.COMPONENT_LABEL}=operator"
    if release:
        selector += f",app.kubernetes.io/instance={release}"
    deadline = time.monotonic() + seconds
    while True:
        try:
            pods, _ = await kube.list(PODS, namespace, selector)
        except KubeError as error:
            problem = f"cannot tell whether the operator has stopped: {error}"
        else:
            if not (running := [pod["metadata"]["name"] for pod in pods if _may_run(pod)]):
                return []
            problem = (
                f"the operator still runs after {seconds} s ({', '.join(running)}) and may undo "
                "this: run it again once the operator has stopped"
            )
        if time.monotonic() >= deadline:
            return [problem]
        await asyncio.sleep(POLL_SECONDS)


def _may_run(pod: Json) -> bool:
    # On a node that has gone, a pod outlasts its grace period for good.
    deadline = pod["metadata"].get("deletionTimestamp")
    overdue = deadline and datetime.fromisoformat(deadline) < datetime.now(UTC)
    return not overdue and not has_ended(pod)


async def _free_pods(kube: Kube, namespace: str | None) -> list[str]:
    # Whatever has become of their labels.
    pods, _ = await kube.list(
        ANY_PODS, namespace, compact=lambda pod: {"metadata": pod["metadata"]}
    )
    held = [pod for pod in pods if names.FINALIZER in pod["metadata"].get("finalizers", [])]
    problems = []
    for pod in held:
        name = "{namespace}/{name}".format_map(pod["metadata"])
        metadata: Json = {"$deleteFromPrimitiveList/finalizers": [names.FINALIZER]}
        if progress_of(pod).do_not_disrupt:
            metadata["annotations"] = {names.DO_NOT_DISRUPT_ANNOTATION: None}
        try:
            await kube.patch(PODS, pod, {"metadata": metadata}, style=STRATEGIC, lock=False)
            typer.echo(f"pod {name}: finalizer removed")
        except KubeError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                problems.append(f"pod {name} keeps its finalizer: {error}")
    if not held:
        typer.echo("no pod has our finalizer")
    return problems


async def _free_nodes(kube: Kube, namespace: str | None) -> list[str]:
    for _ in range(ATTEMPTS):
        try:
            nodes, _ = await kube.list(NODES)
        except KubeError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            typer.echo("nodes were not looked at: this account may not list them")
            return []
        problems = []
        for node in nodes:
            name = node["metadata"]["name"]
            try:
                if done := await _free_node(kube, node, namespace):
                    typer.echo(f"node {name}: {done}")
            except KubeError as error:
                problems.append(f"node {name} keeps its taint: {error}")
        # A kubelet's report may have come between the list and the patch.
        if not problems:
            break
    return problems


async def _free_node(kube: Kube, node: Json, namespace: str | None) -> str | None:
    entries = leak_annotation.read(node)
    kept = [each for each in entries if namespace and each.namespace != namespace]
    annotated = names.LEAKS_ANNOTATION in node["metadata"].get("annotations", {})
    marked = annotated or leak_annotation.is_tainted(node)
    if not marked or (namespace and kept == entries):
        return None
    for each in entries:
        if each.rule and each not in kept:
            await device_taints.remove(kube, each.rule)
    await kube.patch(NODES, node, leak_annotation.patch(node, kept))
    return "taint kept for leaks of other namespaces" if kept else "taint removed"
