"""A node's name, addresses and files."""

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from e2e.cluster import addresses
from e2e.cluster.cache import STATE

_NODES = STATE / "nodes"


@dataclass(frozen=True)
class Node:
    number: int  # from 1; the first node shares the control plane's network

    @property
    def name(self) -> str:
        return f"node-{self.number}"

    @property
    def address(self) -> IPv4Address:
        return addresses.NODES[self.number]

    @property
    def pods(self) -> IPv4Network:
        return list(addresses.PODS.subnets(new_prefix=24))[self.number]

    @property
    def folder(self) -> Path:
        """Holds the node's configuration, and what it sees as /run, /var/lib and /var/log."""
        return _NODES / self.name

    @property
    def containerd_socket(self) -> Path:
        return self.folder / "run/containerd/containerd.sock"


def all_nodes() -> list[Node]:
    return [Node(number) for number in range(1, len(list(_NODES.iterdir())) + 1)]
