"""Process 1 of the cluster's namespaces. When it ends, the kernel ends all the rest."""

import os
import sys
from functools import partial
from pathlib import Path

import yaml

from e2e.cluster import addresses, features
from e2e.cluster.api_server import start_api_server
from e2e.cluster.cache import KUBECONFIG, STATE
from e2e.cluster.errors import ClusterError
from e2e.cluster.native import network
from e2e.cluster.native.node import Node, all_nodes
from e2e.cluster.processes import Daemons, flags, run, succeeds
from e2e.cluster.steps import concurrently
from e2e.cluster.tools import tools


def boot(pause_image: str) -> None:
    network.create_bridge()
    daemons = Daemons(STATE / "logs")
    _start_control_plane(daemons)
    _start_dns(daemons)
    kubectl = (tools() / "kubectl", "--kubeconfig", KUBECONFIG)
    # Lets the API server fetch logs and exec.
    binding = {"clusterrole": "system:kubelet-api-admin", "user": "kube-apiserver-kubelet-client"}
    run(*kubectl, "create", "clusterrolebinding", "kubelet-api", *flags(binding))
    concurrently(*(partial(_boot_node, node, pause_image) for node in all_nodes()))
    # Pods are refused until the controllers have made this account.
    has_account = partial(succeeds, *kubectl, "get", "serviceaccount", "default")
    daemons.wait_for("kube-controller-manager", has_account)


def _start_control_plane(daemons: Daemons) -> None:
    gates = {"feature-gates": features.as_flag(features.GATES)}
    apis = {"runtime-config": features.as_flag(features.APIS)}
    options = {"kubelet-preferred-address-types": "InternalIP", **gates, **apis}
    start_api_server(STATE, daemons, str(addresses.CONTROL_PLANE), options)
    common = flags({"kubeconfig": KUBECONFIG, "leader-elect": False, "secure-port": 0, **gates})
    controllers = {
        "root-ca-file": STATE / "pki/ca.crt",
        "service-account-private-key-file": STATE / "pki/sa.key",
        "flex-volume-plugin-dir": STATE / "volume-plugins",
        "horizontal-pod-autoscaler-sync-period": "5s",
    }
    manager = tools() / "kube-controller-manager"
    daemons.start("kube-controller-manager", [manager, *common, *flags(controllers)])
    daemons.start("kube-scheduler", [tools() / "kube-scheduler", *common])


def _start_dns(daemons: Daemons) -> None:
    """For the cluster's own names alone."""
    context = yaml.safe_load(KUBECONFIG.read_text())["current-context"]
    (config := STATE / "Corefile").write_text(f"""\
. {{
  bind {addresses.CONTROL_PLANE}
  kubernetes cluster.local in-addr.arpa {{
    kubeconfig {KUBECONFIG} {context}
  }}
}}
""")
    daemons.start("coredns", [tools() / "coredns", "-conf", config])


def _boot_node(node: Node, pause_image: str) -> None:
    namespaces = ["--mount", "--net"] if node.number > 1 else ["--mount"]
    module = "e2e.cluster.native.boot_node"
    run("unshare", *namespaces, sys.executable, "-m", module, str(node.number), pause_image)


if __name__ == "__main__":
    try:
        boot(pause_image=sys.argv[1])
    except ClusterError as error:
        sys.exit(str(error))
    Path(sys.argv[2]).touch()
    # All that is left to do is to reap orphans.
    os.execlp("catatonit", "catatonit", "-P")
