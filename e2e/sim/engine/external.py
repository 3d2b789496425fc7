"""Elastic expert parallelism where each rank is a server, and all must be called at once."""

import asyncio
import os
from argparse import Namespace
from collections import defaultdict

from e2e.sim.engine.core import Engine
from e2e.sim.engine.elastic import Resizer
from e2e.sim.engine.profile import Profile
from e2e.sim.link import Link


class Barriers:
    """Rank 0 keeps them."""

    def __init__(self, flags: Namespace) -> None:
        self._address = flags.data_parallel_address, flags.data_parallel_rpc_port
        self._waiting: dict[str, list[Link]] = defaultdict(list)

    async def serve(self) -> None:
        self._server = await asyncio.start_server(self._admit, *self._address)

    async def wait(self, name: str, count: int) -> None:
        while True:
            try:
                link = Link(*await asyncio.open_connection(*self._address))
                break
            except OSError:
                await asyncio.sleep(0.1)
        link.send(name=f"{name} {count}", count=count)
        await link.receive()
        link.close()

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        asked = await (link := Link(reader, writer)).receive()
        self._waiting[asked["name"]].append(link)
        if len(self._waiting[asked["name"]]) == asked["count"]:
            for each in self._waiting.pop(asked["name"]):
                each.send()


class ExternalResizer(Resizer):
    def __init__(self, engine: Engine, profile: Profile) -> None:
        super().__init__(engine, profile)
        self._size: int = engine.flags.data_parallel_size
        self._barriers = Barriers(engine.flags)

    async def join(self) -> None:
        if self._engine.first_rank == 0:
            await self._barriers.serve()
        joins = os.environ.get("VLLM_ELASTIC_EP_SCALE_UP_LAUNCH") == "1"
        for step in ("prepared", "paused") if joins else ("launched",):
            await self._barriers.wait(step, self._size)

    async def _resize(self, size: int, drain_timeout: int) -> None:
        engine = self._engine
        async with self._lock:
            if size == self._size:
                return
            if size > engine.flags.elastic_ep_max_dp_size:
                raise ValueError(f"Cannot scale to data_parallel_size {size}")
            involved = max(size, self._size)
            try:
                async with asyncio.timeout(engine.settings.join_timeout_seconds):
                    await self._barriers.wait("prepared", involved)
            except TimeoutError:
                raise RuntimeError("timed out waiting for the ranks to prepare") from None
            self.gate_shut, self.is_retired = True, engine.first_rank >= size
            if self.is_retired:
                engine.abort_requests(engine.ranks[0])
            await self._pause(engine.ranks)
            await self._barriers.wait("paused", involved)
            await asyncio.sleep(engine.settings.commit_seconds)
            engine.ranks[0].link.send(pause=None)
            self._size, self.gate_shut = size, self.is_retired
