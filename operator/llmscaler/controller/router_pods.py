"""Finds the pods behind a router's Service. Each keeps a list of its own, so each is told."""

from dataclasses import dataclass
from http import HTTPStatus

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.router import Router
from llmscaler.kube import kinds
from llmscaler.kube.client import Kube, KubeError


class NoRouterError(Exception):
    """The Service leads to no pod that could be given members."""


@dataclass(frozen=True)
class RouterPod:
    name: str
    uid: str
    address: str


async def find(kube: Kube, namespace: str, router: Router) -> list[RouterPod]:
    """Not by endpoints: anyone's address can be put there, and an empty router is not Ready."""
    try:
        spec = (await kube.get(kinds.SERVICES, namespace, router.service))["spec"]
    except KubeError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            raise NoRouterError("does not exist") from None
        raise
    if spec.get("type") == "ExternalName":
        raise NoRouterError("is an ExternalName, but must select the router's pods")
    if not spec.get("selector"):
        raise NoRouterError("has no selector, but must select the router's pods")
    target = _target_port(spec.get("ports", []), router.port)
    selector = ",".join(f"{label}={value}" for label, value in spec["selector"].items())
    pods, _ = await kube.list(kinds.ANY_PODS, namespace, selector)
    running = [
        pod for pod in pods if pod["status"].get("phase") == "Running" and "podIP" in pod["status"]
    ]
    if not running:
        raise NoRouterError("selects no running pod")
    found = [
        RouterPod(
            pod["metadata"]["name"],
            pod["metadata"]["uid"],
            names.host_port(pod["status"]["podIP"], port),
        )
        for pod in running
        if (port := _port_of(pod, target))
    ]
    if not found:
        raise NoRouterError(f"selects no running pod with a port named {target}")
    return found


def _target_port(ports: list[Json], wanted: int | None) -> int | str:
    matching = [
        each for each in ports if each["protocol"] == "TCP" and wanted in (None, each["port"])
    ]
    if not matching:
        raise NoRouterError(f"has no TCP port {wanted or ''}".strip())
    if len(matching) > 1:
        raise NoRouterError("has several ports: set the router's port")
    target: int | str = matching[0]["targetPort"]
    return target


def _port_of(pod: Json, target: int | str) -> int | None:
    if isinstance(target, int):
        return target
    containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
    ports = (port for container in containers for port in container.get("ports", []))
    return next((port["containerPort"] for port in ports if port.get("name") == target), None)
