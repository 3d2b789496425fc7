"""An API server with no kubelet, and on it one release of the chart for each fleet."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

import yaml

from e2e.bench.operator.audit import Audit
from e2e.bench.operator.fleet import PODS_EACH, Fleet, populate
from e2e.cluster.api_server import LOOPBACK, start_api_server
from e2e.cluster.cache import PROJECT
from e2e.cluster.processes import Daemons, run
from e2e.cluster.tools import tools
from llmscaler.kube.client import Kube
from llmscaler.kube.kubeconfig import Access

FIRST_POD_IP = IPv4Address("127.81.0.1")


@dataclass(frozen=True)
class Stage:
    admin: Access
    audit: Audit
    fleets: list[Fleet]


@contextmanager
def staged(folder: Path, sizes: Sequence[int]) -> Iterator[Stage]:
    daemons, audit = Daemons(folder / "logs"), Audit(folder)
    try:
        options = {
            "endpoint-reconciler-type": "none",  # an endpoint may not be a loopback address
            "disable-admission-plugins": "ServiceAccount",  # nothing makes the default accounts
            **audit.server_options,
        }
        kubeconfig = start_api_server(folder, daemons, LOOPBACK, options)
        stage, ip = Stage(Access(str(kubeconfig)), audit, []), FIRST_POD_IP
        for size in sizes:
            fleet = Fleet(size, ip, folder / str(size))
            _install(kubeconfig, fleet, with_crd=not stage.fleets)
            asyncio.run(_populate(stage.admin, fleet))
            stage.fleets.append(fleet)
            ip += size * PODS_EACH
        yield stage
    finally:
        daemons.kill()


def _install(kubeconfig: Path, fleet: Fleet, *, with_crd: bool) -> None:
    """Leaves the chart's settings, and a kubeconfig with no more than its account's rights."""
    scope = (f"--kubeconfig={kubeconfig}", f"--namespace={fleet.namespace}")
    values = f"watchNamespace={fleet.namespace},skipCrd={str(not with_crd).lower()}"
    helm, kubectl = (tools() / "helm", *scope), (tools() / "kubectl", *scope)
    chart = PROJECT / "charts/llmscaler"
    run(*helm, "install", "llmscaler", chart, "--create-namespace", f"--set={values}")
    run(*kubectl, "wait", "crd", "--all", "--for=condition=Established")

    fleet.folder.mkdir()
    config_map = json.loads(run(*kubectl, "get", "configmap", "llmscaler", "--output=json"))
    settings = yaml.safe_load(config_map["data"]["settings.yaml"])
    fleet.settings.write_text(json.dumps(settings | {"healthPort": None}))
    config = yaml.safe_load(kubeconfig.read_text())
    token = run(*kubectl, "create", "token", "llmscaler", "--duration=24h")
    config["users"][0]["user"] = {"token": token.strip()}
    fleet.kubeconfig.write_text(json.dumps(config))


async def _populate(admin: Access, fleet: Fleet) -> None:
    async with Kube.connect(admin) as kube:
        await populate(kube, fleet)
