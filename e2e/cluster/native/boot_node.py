"""Runs in a node's own namespaces: starts its daemons, and exits once the node is Ready."""

import os
import sys
from pathlib import Path

from e2e.cluster import addresses
from e2e.cluster.cache import KUBECONFIG
from e2e.cluster.errors import ClusterError
from e2e.cluster.native import cgroups, layout, network
from e2e.cluster.native.node import Node
from e2e.cluster.native.node_config import write_containerd_config, write_kubelet_config
from e2e.cluster.native.packages import CONTAINERD_TOOLS
from e2e.cluster.processes import Daemons, flags, run, succeeds
from e2e.cluster.tools import tools

PRIVATE_FOLDERS = (Path("/run"), Path("/var/lib"), Path("/var/log"))
# No namespace covers these, and a kubelet sets them as it likes: it would make the host reboot
# on a kernel oops. It gets plain files in their place.
_HOST_WIDE_SETTINGS = (
    "kernel/keys/root_maxbytes",
    "kernel/keys/root_maxkeys",
    "kernel/panic",
    "kernel/panic_on_oops",
    "vm/overcommit_memory",
    "vm/panic_on_oom",
)


def boot_node(node: Node, pause_image: str) -> None:
    _mount_private_files(node)
    if node.number > 1:
        network.join_bridge(node)
    daemons = Daemons(node.folder / "var/log")

    os.environ["PATH"] = f"{CONTAINERD_TOOLS}:{os.environ['PATH']}"  # for containerd's shim
    config = write_containerd_config(node, pause_image)
    daemons.start("containerd", ["containerd", "--config", config])
    daemons.wait_for("containerd", node.containerd_socket.exists)
    layout.load(pause_image, node.containerd_socket)

    identity = {"kubeconfig": KUBECONFIG, "hostname-override": node.name}
    kubelet = {
        "config": write_kubelet_config(node, cgroups.create(node.name)),
        "node-ip": node.address,
    }
    proxy = {
        "cluster-cidr": addresses.PODS,
        "oom-score-adj": 0,
        # Zero leaves the host's connection tracking as it is.
        "conntrack-max-per-core": 0,
        "conntrack-tcp-timeout-established": 0,
        "conntrack-tcp-timeout-close-wait": 0,
    }
    daemons.start("kubelet", [tools() / "kubelet", *flags(identity), *flags(kubelet)])
    daemons.start("kube-proxy", [tools() / "kube-proxy", *flags(identity), *flags(proxy)])
    daemons.wait_for("kubelet", lambda: _is_ready(node))
    daemons.wait_for("kube-proxy", lambda: "default/kubernetes" in run("iptables-save"))


def _mount_private_files(node: Node) -> None:
    for folder in PRIVATE_FOLDERS:
        private = node.folder / folder.relative_to("/")
        private.mkdir(parents=True)
        run("mount", "--no-mtab", "--bind", private, folder)
    for name in _HOST_WIDE_SETTINGS:
        setting, copy = Path("/proc/sys", name), node.folder / "sysctl" / name
        if setting.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(setting.read_text())
            run("mount", "--no-mtab", "--bind", copy, setting)
    # For volumes with mount propagation. The host is not a peer: unshare cut that tie.
    run("mount", "--make-rshared", "/")


def _is_ready(node: Node) -> bool:
    kubectl = (tools() / "kubectl", "--kubeconfig", KUBECONFIG)
    return succeeds(*kubectl, "wait", "node", node.name, "--for=condition=Ready", "--timeout=2s")


if __name__ == "__main__":
    try:
        boot_node(Node(int(sys.argv[1])), pause_image=sys.argv[2])
    except ClusterError as error:
        sys.exit(str(error))
