"""A cluster from kind, for a Linux machine where Docker runs."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from e2e.cluster import addresses
from e2e.cluster.cache import KUBECONFIG, STATE
from e2e.cluster.clients import kubectl
from e2e.cluster.errors import ClusterError
from e2e.cluster.processes import flags, run, succeeds
from e2e.cluster.tools import KUBERNETES_VERSION, tools

CLUSTER = "llmscaler"
_CONFIG = STATE / "kind.json"
# Marks our routes on the host, so that exactly those can be removed.
_OUR_ROUTES = ("proto", "195")
_PATCHES = (
    {"kind": "InitConfiguration", "nodeRegistration": {"taints": []}},
    {
        "kind": "ClusterConfiguration",
        "controllerManager": {"extraArgs": {"horizontal-pod-autoscaler-sync-period": "5s"}},
    },
)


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
        config = {
            "apiVersion": "kind.x-k8s.io/v1alpha4",
            "kind": "Cluster",
            "networking": {
                "podSubnet": str(addresses.PODS),
                "serviceSubnet": str(addresses.SERVICES),
            },
            "nodes": [{"role": "control-plane"}] + [{"role": "worker"}] * (nodes - 1),
            "kubeadmConfigPatches": [json.dumps(patch) for patch in _PATCHES],
        }
        kind = tools() / "kind"
        _CONFIG.write_text(json.dumps(config))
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
