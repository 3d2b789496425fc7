"""Where rank processes run: beside the API server, or on the nodes of a Ray cluster."""

import asyncio
import os
from argparse import Namespace
from contextlib import suppress
from typing import Protocol

from e2e.sim.gpu.memory import visible_devices
from e2e.sim.link import Link, Message
from e2e.sim.processes import RankProcess
from e2e.sim.rank import RankSpec
from e2e.sim.ray import client


class Placement(Protocol):
    async def launch(self, specs: list[RankSpec]) -> None:
        """Start the first ranks, or raise ValueError if they do not fit."""

    def remove(self, rank: int) -> None:
        """Tell a rank to go, without waiting for it."""


class LocalPlacement:
    def __init__(self) -> None:
        self._processes: dict[int, RankProcess] = {}

    async def launch(self, specs: list[RankSpec]) -> None:
        free = visible_devices()
        if chosen := os.environ.get("CUDA_VISIBLE_DEVICES"):
            free = [free[int(index)] for index in chosen.split(",")]
        if (needed := sum(spec.gpus for spec in specs)) > len(free):
            raise ValueError(f"World size ({needed}) exceeds the available GPUs ({len(free)})")
        for spec in specs:
            devices, free = free[: spec.gpus], free[spec.gpus :]
            self._processes[spec.rank] = RankProcess(spec, devices)

    def remove(self, rank: int) -> None:
        if process := self._processes.pop(rank, None):
            process.stop()

    async def until_one_exits(self) -> None:
        exits = [process.exited for process in self._processes.values()]
        await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)


class RayPlacement:
    def __init__(self, gcs: Link, flags: Namespace) -> None:
        self._gcs = gcs
        self._leader_ip: str = flags.data_parallel_address
        self._ranks_per_node: int = flags.data_parallel_size_local
        self._node_ids: dict[int, str] = {}
        self._asking = asyncio.Lock()

    async def launch(self, specs: list[RankSpec]) -> None:
        """Pack strictly: the leader takes its share, and each other node the same or none."""
        share, gpus = self._ranks_per_node, specs[0].gpus
        leader, *others = await self._nodes()
        if leader["free_gpus"] < share * gpus:
            raise ValueError(f"Not enough resources for {share} DP ranks on the DP master node")
        nodes = [node for node in (leader, *others) if node["free_gpus"] >= share * gpus]
        slots = [node for node in nodes for _ in range(share)]
        if len(slots) < len(specs):
            raise ValueError(f"Not enough resources to allocate {len(specs)} placement groups")
        self._create(specs, slots)

    async def grow(self, specs: list[RankSpec]) -> bool:
        """Start as many as fit, and say whether that is all."""
        gpus = specs[0].gpus
        slots = [node for node in await self._nodes() for _ in range(node["free_gpus"] // gpus)]
        self._create(specs, slots)
        return len(slots) >= len(specs)

    def remove(self, rank: int) -> None:
        self._gcs.send(remove=f"dp_rank_{rank}")

    def kill_worker(self, rank: int) -> None:
        """Its group stays."""
        self._gcs.send(kill_worker=f"dp_rank_{rank}")

    async def until_its_node_is_lost(self, rank: int) -> None:
        with suppress(ConnectionError):
            while self._node_ids[rank] in {node["id"] for node in await self._nodes()}:
                await asyncio.sleep(0.2)

    def _create(self, specs: list[RankSpec], slots: list[Message]) -> None:
        for spec, node in zip(specs, slots, strict=False):
            self._node_ids[spec.rank] = node["id"]
            self._gcs.send(create=f"dp_rank_{spec.rank}", node_id=node["id"], spec=spec._asdict())

    async def _nodes(self) -> list[Message]:
        """The leader, then the others newest first, so that rank never follows join order."""
        async with self._asking:
            self._gcs.send(list_nodes=True)
            joined: list[Message] = (await self._gcs.receive())["nodes"]
        leaders = [node for node in joined if node["ip"] == self._leader_ip]
        if not leaders:
            raise ValueError(f"The DP master node (ip: {self._leader_ip}) is missing or dead")
        return leaders + [node for node in reversed(joined) if node not in leaders]


async def choose(flags: Namespace) -> Placement:
    if flags.data_parallel_backend != "ray":
        return LocalPlacement()
    address = os.environ.get("RAY_ADDRESS", f"{flags.data_parallel_address}:6379")
    return RayPlacement(await client.connect(address, role="driver"), flags)
