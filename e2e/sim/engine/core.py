"""The API server's side of its ranks: starts them, hands them requests, notices their death."""

import asyncio
import os
import time
import uuid
from argparse import Namespace
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import NamedTuple

from e2e.sim.engine import vocabulary
from e2e.sim.engine.metrics import Metrics
from e2e.sim.engine.placement import Placement, RayPlacement
from e2e.sim.engine.wire import ApiError, engine_dead
from e2e.sim.gpu.memory import TOTAL_MIB, visible_devices
from e2e.sim.link import Link, Message
from e2e.sim.rank import RankSpec
from e2e.sim.scheduler import BLOCK_TOKENS
from e2e.sim.settings import Settings


class Output(NamedTuple):
    text: str
    finish_reason: str | None
    token_ids: tuple[int, ...] = ()


@dataclass
class Generation:
    prompt_tokens: int
    max_tokens: int
    # Of the prompt's last word, if that was generated.
    position: int
    tokens: int = 0
    arrived: float = field(default_factory=time.monotonic)
    outputs: asyncio.Queue[Output | ApiError] = field(default_factory=asyncio.Queue)


@dataclass
class Rank:
    number: int
    link: Link
    generations: dict[str, Generation] = field(default_factory=dict)
    paused: asyncio.Event = field(default_factory=asyncio.Event)


class Engine:
    def __init__(self, flags: Namespace, settings: Settings, placement: Placement) -> None:
        self.flags = flags
        self.settings = settings
        self.placement = placement
        self.ranks: list[Rank] = []
        # With external load balancing it has one rank, which only it knows as 0.
        self.first_rank: int = flags.data_parallel_rank or 0
        self._size: int = flags.data_parallel_size if flags.data_parallel_rank is None else 1
        self.metrics = Metrics(flags.served_model_name[0], self._size, self.first_rank)
        self.dead = asyncio.Event()
        self.accepting = True
        self.watches_ray_actors = True
        self._started: dict[int, asyncio.Future[Rank]] = {}
        self._turn = 0

    async def start(self) -> None:
        is_external = self.flags.data_parallel_rank is not None
        self._host = "127.0.0.1" if is_external else self.flags.data_parallel_address
        self._listener = await asyncio.start_server(self._follow_rank, self._host, 0)
        specs = self.expect_ranks(self._size)
        await self.placement.launch(specs)
        async with asyncio.timeout(float(os.environ.get("VLLM_ENGINE_READY_TIMEOUT_S", "600"))):
            self.ranks = await self.await_loaded(specs)

    def expect_ranks(self, size: int) -> list[RankSpec]:
        """Describe the ranks that are missing from `size`, and get ready for them to call."""
        flags = self.flags
        on_gpu = flags.data_parallel_backend == "ray" or visible_devices()
        numbers = range(len(self.ranks), size)
        self._started |= {number: asyncio.Future() for number in numbers}
        return [
            RankSpec(
                rank=number,
                server_host=self._host,
                server_port=self._listener.sockets[0].getsockname()[1],
                gpus=flags.tensor_parallel_size * flags.pipeline_parallel_size if on_gpu else 0,
                mib_per_gpu=int(TOTAL_MIB * flags.gpu_memory_utilization),
                max_num_seqs=flags.max_num_seqs,
                settings=self.settings._asdict(),
            )
            for number in numbers
        ]

    async def await_loaded(self, specs: list[RankSpec]) -> list[Rank]:
        return await asyncio.gather(*(self._started[spec.rank] for spec in specs))

    def remove_rank(self, number: int) -> None:
        del self._started[number]
        self.placement.remove(number)

    def kill_ranks(self) -> None:
        """Open replies are told nothing, so they freeze."""
        for number in list(self._started):
            self.remove_rank(number)

    def abort_requests(self, rank: Rank) -> None:
        for request in list(rank.generations):
            rank.link.send(cancel=request)
            self._finish(rank, request, Output("", "abort"))
        self.metrics.set_gauges(rank.number, running=0, waiting=0, kv_cache=0)

    async def until_idle(self) -> None:
        while any(rank.generations for rank in self.ranks):
            await asyncio.sleep(0.1)

    def check_alive(self) -> None:
        if self.dead.is_set() or self.settings.fail_completions:
            raise engine_dead()
        if not self.accepting:
            raise ApiError(500, "cannot schedule new futures after shutdown", "InternalServerError")

    async def generate(
        self, prompt: list[str], max_tokens: int, rank_number: int | None
    ) -> AsyncGenerator[Output]:
        self.check_alive()
        rank = self._pick_rank(rank_number)
        request, position = uuid.uuid4().hex, vocabulary.position_after(prompt)
        generation = rank.generations[request] = Generation(len(prompt), max_tokens, position)
        blocks = _block_hashes(prompt) if self.settings.has_costs else []
        rank.link.send(add=request, max_tokens=max_tokens, prompt_tokens=len(prompt), blocks=blocks)
        try:
            while not isinstance(output := await generation.outputs.get(), ApiError):
                yield output
                if output.finish_reason:
                    return
            raise output
        finally:
            if rank.generations.pop(request, None):
                rank.link.send(cancel=request)

    def _pick_rank(self, number: int | None) -> Rank:
        size = len(self.ranks)
        if number is None:
            self._turn = (self._turn + 1) % size
            in_turn = self.ranks[self._turn :] + self.ranks[: self._turn]
            return min(in_turn, key=lambda rank: len(rank.generations))
        if not 0 <= number < size:
            message = f"data_parallel_rank {number} is out of range [0, {size})."
            raise ApiError(400, message, "BadRequestError")
        return self.ranks[number]

    async def _follow_rank(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        link = Link(reader, writer)
        rank = Rank((await link.receive())["rank"], link)
        started = self._started.get(rank.number)
        cause = "its process ended"
        async for message in link:
            if started is None or self._started.get(rank.number) is not started:
                continue  # removed on purpose
            if "tokens" in message:
                self._take_step(rank, message)
            elif "error" in message:
                cause = message["error"]
            elif not started.done():
                started.set_result(rank)
        link.close()
        if started is None or self._started.get(rank.number) is not started:
            return
        if not started.done():
            started.set_exception(RuntimeError(f"rank {rank.number} failed to start: {cause}"))
        elif not started.cancelled():
            await self._lose_a_worker(rank.number)

    async def _lose_a_worker(self, number: int) -> None:
        if self.flags.nnodes > 1:
            self.freeze()
            return
        if isinstance(self.placement, RayPlacement):
            self.freeze()
            if not self.watches_ray_actors:
                return
            # vLLM watches the cores' actors alone, and those outlive their workers.
            await self.placement.until_its_node_is_lost(number)
        self.die()

    def freeze(self) -> None:
        """The ranks wait for a lost peer in their next exchange, for good."""
        for rank in self.ranks:
            rank.link.send(freeze=True)

    def _take_step(self, rank: Rank, step: Message) -> None:
        if step["paused"]:
            rank.paused.set()
        self.metrics.count_tokens(rank.number, len(step["tokens"]))
        if cache := step.get("cache"):
            self.metrics.count_cache(rank.number, *cache)
        for request in step["tokens"]:
            if request in rank.generations:  # a cancellation may still be on its way
                self._take_token(rank, request)
        if (gauges := step.get("gauges")) and rank.number < len(self.ranks):
            cached = sum(g.prompt_tokens + g.tokens for g in rank.generations.values() if g.tokens)
            usage = min(1, cached / self.settings.kv_tokens)
            self.metrics.set_gauges(rank.number, gauges["running"], gauges["waiting"], usage)

    def _take_token(self, rank: Rank, request: str) -> None:
        generation = rank.generations[request]
        generation.tokens += 1
        if generation.tokens == 1:
            waited = time.monotonic() - generation.arrived
            self.metrics.count_prefill(rank.number, generation.prompt_tokens, waited)
        word = vocabulary.generated(
            self.first_rank + rank.number, generation.position + generation.tokens
        )
        text, ids = f" {word}", (vocabulary.id_of(word),)
        if generation.tokens < generation.max_tokens:
            generation.outputs.put_nowait(Output(text, None, ids))
        else:
            self._finish(rank, request, Output(text, "length", ids))

    def _finish(self, rank: Rank, request: str, last: Output) -> None:
        generation = rank.generations.pop(request)
        generation.outputs.put_nowait(last)
        took = time.monotonic() - generation.arrived
        self.metrics.count_finish(rank.number, str(last.finish_reason), took)

    def die(self) -> None:
        """One dead rank takes all the others, and every request, with it."""
        self.dead.set()
        for started in self._started.values():
            if not started.done():
                started.set_exception(RuntimeError("another rank died"))
        self.kill_ranks()
        for rank in self.ranks:
            rank.paused.set()
            for generation in rank.generations.values():
                generation.outputs.put_nowait(engine_dead())


def _block_hashes(prompt: list[str]) -> list[int]:
    """Each covers all that comes before it too."""
    hashes = [0]
    for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], *prompt[end - BLOCK_TOKENS : end])))
    return hashes[1:]
