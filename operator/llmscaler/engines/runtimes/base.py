"""How the pods of one engine start, find each other, authenticate and report their ranks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol

import httpx

from llmscaler.api.sidecar import Placement
from llmscaler.protocol.topology import Topology


class RankServers(httpx.AsyncBaseTransport, ABC):
    """Ranks that each have an HTTP server. Called through this, they answer as one engine."""

    # Of those that listen, by rank.
    origins: Mapping[int, str]

    @abstractmethod
    async def watch(self) -> None:
        """Keeps `origins` current."""


class Runtime(Protocol):
    name: str
    # Holds the token that the pods of a deployment share.
    token_env: str
    # If not, they take none of its flags.
    followers_run_the_engine: bool

    def api_url(self, pod_ip: str) -> str:
        """Where the leader's sidecar reads the ranks, with that token."""

    def leader_arguments(self, topology: Topology, command: list[str]) -> list[str]:
        """The launcher's last options, and the command that starts the engine on it."""

    def follower_arguments(
        self, topology: Topology, leader_ip: str, command: list[str]
    ) -> list[str]:
        """Likewise, to join a pod to its leader."""

    def env(self, leader_ip: str) -> dict[str, str]: ...

    async def read_placement(self, api: httpx.AsyncClient, *, lingering: bool = False) -> Placement:
        """`lingering` also looks for what is left of removed ranks, which costs more."""

    async def read_dead_ranks(self, api: httpx.AsyncClient) -> dict[int, str]:
        """The ranks that are still listed though one of their workers has died, and which one."""

    def rank_servers(
        self, api: httpx.AsyncClient, transport: httpx.AsyncBaseTransport
    ) -> RankServers | None:
        """None if the leader's one server speaks for all ranks."""
