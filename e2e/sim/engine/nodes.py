"""One engine over several nodes. As in vLLM, neither side notices that the other is gone."""

import asyncio
from argparse import Namespace
from collections.abc import Callable

from e2e.sim.engine.placement import LocalPlacement
from e2e.sim.link import Link
from e2e.sim.rank import RankSpec


class NodesPlacement(LocalPlacement):
    def __init__(self, flags: Namespace) -> None:
        super().__init__()
        self.on_loss: Callable[[], None] = lambda: None
        self._flags = flags
        self._followers = {rank: asyncio.Future[Link]() for rank in range(1, flags.nnodes)}

    async def launch(self, specs: list[RankSpec]) -> None:
        flags = self._flags
        self._server = await asyncio.start_server(self._admit, flags.master_addr, flags.master_port)
        own, *others = _by_node(specs, flags.nnodes)
        for link, share in zip(
            await asyncio.gather(*self._followers.values()), others, strict=True
        ):
            link.send(specs=[spec._asdict() for spec in share])
        await super().launch(own)

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async for message in (link := Link(reader, writer)):
            # Nothing rejoins.
            if not (follower := self._followers[message["node_rank"]]).done():
                follower.set_result(link)
        self.on_loss()


async def follow(flags: Namespace) -> None:
    """`--headless`: returns when one of its workers has died."""
    while True:
        try:
            link = Link(*await asyncio.open_connection(flags.master_addr, flags.master_port))
            break
        except OSError:
            await asyncio.sleep(0.2)
    link.send(node_rank=flags.node_rank)
    specs = [RankSpec(**fields) for fields in (await link.receive())["specs"]]
    workers = LocalPlacement()
    try:
        await workers.launch(specs)
        await workers.until_one_exits()
    finally:
        for spec in specs:
            workers.remove(spec.rank)


def _by_node(specs: list[RankSpec], nodes: int) -> list[list[RankSpec]]:
    if (each := len(specs) // nodes) > 0:
        return [specs[node * each : (node + 1) * each] for node in range(nodes)]
    # On its further nodes a rank only holds memory, under a number that no request has.
    span = nodes // len(specs)
    return [
        [spec._replace(gpus=spec.gpus // span, rank=-part or spec.rank)]
        for spec in specs
        for part in range(span)
    ]
