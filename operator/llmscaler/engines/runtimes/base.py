"""How the pods of one engine start, find each other, authenticate and report their ranks."""

from typing import Protocol

import httpx

from llmscaler.api.sidecar import Placement
from llmscaler.protocol.topology import Topology


class Runtime(Protocol):
    name: str
    # Holds the token that the pods of a deployment share.
    token_env: str
    # Where the leader's sidecar reads the ranks, with that token.
    api_url: str

    def leader_arguments(self, topology: Topology) -> list[str]:
        """The launcher's options that start it before the engine."""

    def follower_arguments(self, topology: Topology, leader_ip: str) -> list[str]:
        """The launcher's options and the command that join a pod to its leader."""

    def env(self, leader_ip: str) -> dict[str, str]: ...

    async def read_placement(self, api: httpx.AsyncClient, *, lingering: bool = False) -> Placement:
        """`lingering` also looks for what is left of removed ranks, which costs more."""

    async def read_dead_ranks(self, api: httpx.AsyncClient) -> dict[int, str]:
        """The ranks that are still listed though one of their workers has died, and which one."""
