"""The nodes' network: one bridge, static routes, and no way out."""

from pathlib import Path

from e2e.cluster import addresses
from e2e.cluster.native.node import Node, all_nodes
from e2e.cluster.processes import run

_LINK = "eth0"


def create_bridge() -> None:
    """Set up the network that the control plane, the first node and `e2e/in` share."""
    # Left alone, a bridge changes its hardware address as ports join.
    run("ip", "link", "add", _LINK, "address", "02:00:00:00:00:01", "type", "bridge")
    _configure(Node(1))


def join_bridge(node: Node) -> None:
    """Connect the current network namespace to the bridge, which is in that of process 1."""
    run("ip", "link", "add", _LINK, "type", "veth", "peer", "name", node.name, "netns", "1")
    run("nsenter", "--target=1", "--net", "ip", "link", "set", node.name, "master", _LINK, "up")
    _configure(node)


def _configure(node: Node) -> None:
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", f"{node.address}/{addresses.NODES.prefixlen}", "dev", _LINK)
    run("ip", "link", "set", _LINK, "up")
    # A packet needs some route before kube-proxy's rules can redirect it.
    run("ip", "route", "add", str(addresses.SERVICES), "dev", _LINK)
    for other in all_nodes():
        if other != node:
            run("ip", "route", "add", str(other.pods), "via", str(other.address))
