"""A cluster from kind, for a Linux machine where Docker runs."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from e2e.cluster import addresses, features
from e2e.cluster.cache import KUBECONFIG, STATE
from e2e.cluster.clients import kubectl
from e2e.cluster.errors import ClusterError
from e2e.cluster.processes import flags, run, succeeds
from e2e.cluster.tools import KUBERNETES_MINOR, KUBERNETES_VERSION, tools

CLUSTER = "llmscaler"
_CONFIG = STATE / "kind.json"
# Marks our routes on the host, so that exactly those can be removed.
_OUR_ROUTES = ("proto", "195")
_UNTAINTED = {"kind": "InitConfiguration", "nodeRegistration": {"taints": []}}
_HPA_PERIOD = {"name": "horizontal-pod-autoscaler-sync-period", "value": "5s"}


def configuration(nodes: int) -> dict[str, object]:
    # From 1.36 kind writes kubeadm's v1beta4, where flags are a list.
    as_map = {_HPA_PERIOD["name"]: _HPA_PERIOD["value"]}
    extra = {"extraArgs": [_HPA_PERIOD] if KUBERNETES_MINOR >= 36 else as_map}
    # With one node kind removes the taint itself, and fails if it is not there.
    patches: list[object] = [{"kind": "ClusterConfiguration", "controllerManager": extra}]
    patches += [_UNTAINTED] * (nodes > 1)
    return {
        "apiVersion": "kind.x-k8s.io/v1alpha4",
        "kind": "Cluster",
        "networking": {"podSubnet": str(addresses.PODS), "serviceSubnet": str(addresses.SERVICES)},
        "nodes": [{"role": "control-plane"}] + [{"role": "worker"}] * (nodes - 1),
        "featureGates": features.GATES,
        "runtimeConfig": features.APIS,
        "kubeadmConfigPatches": [json.dumps(patch) for patch in patches],
    }


class Kind:
    name = "kind"

    def missing(self) -> list[str]:
        needs = {
            "Linux": sys.platform == "linux",
            "a running Docker engine (`docker info` fails)": succeeds("docker", "info"),
            "root or sudo, to route to pods": os.geteuid() == 0 or shutil.which("sudo"),
        }
        return [need for need, is_met in needs.items() if not is_met]

    def start(self, nodes: int) -> None:
        kind = tools() / "kind"
        _CONFIG.write_text(json.dumps(configuration(nodes)))
        options = {
            "name": CLUSTER,
            "config": _CONFIG,
            "kubeconfig": KUBECONFIG,
            "image": f"kindest/node:v{KUBERNETES_VERSION}",
        }
        run(kind, "create", "cluster", *flags(options))
        kubectl(self, "wait", "nodes", "--all", "--for=condition=Ready", "--timeout=180s")
        self._route_from_host()

    def _route_from_host(self) -> None:
        gateways = {}
        for node in json.loads(kubectl(self, "get", "nodes", "--output=json"))["items"]:
            address = {each["type"]: each["address"] for each in node["status"]["addresses"]}
            gateways[node["spec"]["podCIDR"]] = address["InternalIP"]
            gateways.setdefault(str(addresses.SERVICES), address["InternalIP"])
        for network, gateway in gateways.items():
            _ip_route("add", network, "via", gateway, *_OUR_ROUTES)

    def is_running(self) -> bool:
        return succeeds("docker", "top", f"{CLUSTER}-control-plane")

    def stop(self) -> None:
        if _CONFIG.exists():
            options = {"name": CLUSTER, "kubeconfig": KUBECONFIG}
            run(tools() / "kind", "delete", "cluster", *flags(options))
            _ip_route("flush", *_OUR_ROUTES)

    def command_prefix(self) -> list[str]:
        return []

    def build_arguments(self) -> dict[str, str]:
        return {}

    def build(self, image: str, context: Path, arguments: Mapping[str, str]) -> None:
        if not succeeds("docker", "image", "inspect", image):
            options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
            run("docker", "build", "--tag", image, *options, context)

    def load(self, image: str) -> None:
        run(tools() / "kind", "load", "docker-image", f"--name={CLUSTER}", image)


def _ip_route(*arguments: str) -> None:
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    # Left on the terminal, where sudo may ask for a password.
    if subprocess.call([*sudo, "ip", "route", *arguments]):
        raise ClusterError(f"`ip route {' '.join(arguments)}` failed")
