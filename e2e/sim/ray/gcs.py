"""The head's record of nodes and placement groups. Nothing is ever taken off its lists."""

import asyncio
import secrets
import time
from dataclasses import dataclass, field

from e2e.sim.link import Link, Message

# A node that goes without a word stays ALIVE until it has failed its health checks.
HEALTH_CHECK_SECONDS = 5


@dataclass(eq=False)
class Node:
    link: Link
    ip: str
    gpus: int
    is_head: bool
    id: str = field(default_factory=lambda: secrets.token_hex(28))
    started_at: float = field(default_factory=time.time)
    dead_at: float | None = None


@dataclass(eq=False)
class Group:
    """A placement group. Its rank's process is its worker; the core exists only on paper."""

    name: str
    job_id: str
    node: Node
    gpu_indexes: list[int]
    id: str = field(default_factory=lambda: secrets.token_hex(18))
    core_id: str = field(default_factory=lambda: secrets.token_hex(16))
    worker_id: str = field(default_factory=lambda: secrets.token_hex(16))
    pid: int = 0
    removed: bool = False
    worker_exited: bool = False


class Gcs:
    def __init__(self, token: str | None) -> None:
        self.token = token
        self.nodes: list[Node] = []
        self.groups: dict[str, Group] = {}
        self._jobs = 0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        try:
            hello = await link.receive()
            accepted = self.token in (None, hello["token"])
            link.send(accepted=accepted)
            if accepted and hello["role"] == "node":
                await self._serve_node(Node(link, hello["ip"], hello["gpus"], hello["is_head"]))
            elif accepted:
                await self._serve_driver(link)
        except ConnectionError:
            pass  # a probe of the port
        finally:
            link.close()

    async def _serve_node(self, node: Node) -> None:
        self.nodes.append(node)
        async for message in node.link:
            match message:
                case {"started": group_id, "pid": pid}:
                    self.groups[group_id].pid = pid
                case {"exited": group_id}:
                    self.groups[group_id].worker_exited = True
                case {"leaving": True}:
                    node.dead_at = time.time()
        node.dead_at = node.dead_at or time.time() + HEALTH_CHECK_SECONDS

    async def _serve_driver(self, link: Link) -> None:
        self._jobs += 1
        job_id = self._jobs.to_bytes(4, "little").hex()
        async for message in link:
            match message:
                case {"list_nodes": True}:
                    link.send(nodes=[self._offer(n) for n in self.nodes if n.dead_at is None])
                case {"create": name, "node_id": node_id, "spec": spec}:
                    self._create(name, job_id, node_id, spec)
                case {"kill_worker": name}:
                    for group in self._live_groups(job_id, name):
                        group.node.link.send(stop=group.id)
                case {"remove": name}:
                    self._remove(job_id, name)
        self._remove(job_id)  # groups and actors end with the driver that made them

    def _offer(self, node: Node) -> Message:
        return {"id": node.id, "ip": node.ip, "free_gpus": len(self._free_gpus(node))}

    def _free_gpus(self, node: Node) -> list[int]:
        """Bookkeeping only: a removed group's process may still be on its GPUs."""
        live = [g for g in self.groups.values() if g.node is node and not g.removed]
        return [i for i in range(node.gpus) if not any(i in g.gpu_indexes for g in live)]

    def _create(self, name: str, job_id: str, node_id: str, spec: Message) -> None:
        node = next(node for node in self.nodes if node.id == node_id)
        group = Group(name, job_id, node, self._free_gpus(node)[: spec["gpus"]])
        self.groups[group.id] = group
        node.link.send(start=group.id, gpu_indexes=group.gpu_indexes, spec=spec)

    def _remove(self, job_id: str, name: str | None = None) -> None:
        for group in self._live_groups(job_id, name):
            group.removed = True
            group.node.link.send(stop=group.id)

    def _live_groups(self, job_id: str, name: str | None) -> list[Group]:
        ours = (each for each in self.groups.values() if each.job_id == job_id)
        return [each for each in ours if name in (None, each.name) and not each.removed]
