"""An elastic vLLM with no Ray: each rank is a server of its own, which `rank_agent.py` starts."""

import asyncio
import contextlib
import json
from http import HTTPStatus

import httpx
from pydantic import BaseModel, ValidationError

from llmscaler.api import names
from llmscaler.api.sidecar import Placement
from llmscaler.engines.base import POD_IP, EngineError
from llmscaler.engines.runtimes.base import RankServers
from llmscaler.protocol.topology import Topology

LOOK_SECONDS = 0.5
# vLLM refuses a size at once, and no rank should be started for that.
REFUSAL_SECONDS = 1.0
_RETIRED = b"has been retired"


class _Rank(BaseModel):
    agent: str
    slot: int
    size: int
    ip: str
    alive: bool
    listens: bool


class _Pod(BaseModel):
    agent: str
    ip: str
    slots: int
    busy: list[int]


class _Table(BaseModel):
    ranks: list[_Rank]
    pods: list[_Pod]
    gpus_per_rank: int


class Agents:
    name = "rank-agent"
    token_env = "LLMSCALER_RANK_TOKEN"
    followers_run_the_engine = True

    def api_url(self, pod_ip: str) -> str:
        return f"http://{names.host_port(pod_ip, names.RENDEZVOUS_PORT)}"

    def leader_arguments(self, topology: Topology, command: list[str]) -> list[str]:
        return self.follower_arguments(topology, POD_IP, command)

    def follower_arguments(
        self, topology: Topology, leader_ip: str, command: list[str]
    ) -> list[str]:
        options = {
            "ip": POD_IP,
            "leader": leader_ip,
            "head-port": names.RENDEZVOUS_PORT,
            "port": names.ENGINE_PORT,
            "slots": topology.gpus_per_pod // topology.gpus_per_rank,
            "gpus-per-rank": topology.gpus_per_rank,
            "size": topology.gpus_at_launch // topology.gpus_per_rank,
        }
        agent = ["python3", f"{names.SHARED_PATH}/rank_agent.py"]
        return ["--", *agent, *(f"--{k}={v}" for k, v in options.items()), "--", *command]

    def env(self, leader_ip: str) -> dict[str, str]:
        return {}

    async def read_placement(self, api: httpx.AsyncClient, *, lingering: bool = False) -> Placement:
        table = await _read(api)
        placed = {(rank.agent, rank.slot) for rank in table.ranks}
        return Placement(
            rank_ips=[rank.ip for rank in table.ranks],
            node_ips=sorted(pod.ip for pod in table.pods),
            gpus=table.gpus_per_rank * sum(pod.slots for pod in table.pods),
            lingering_ips=[
                pod.ip
                for pod in table.pods
                if any((pod.agent, slot) not in placed for slot in pod.busy)
            ],
        )

    async def read_dead_ranks(self, api: httpx.AsyncClient) -> dict[int, str]:
        ranks = enumerate((await _read(api)).ranks)
        return {n: f"rank {n} on {rank.ip} has died" for n, rank in ranks if not rank.alive}

    def rank_servers(
        self, api: httpx.AsyncClient, transport: httpx.AsyncBaseTransport
    ) -> RankServers | None:
        return _Servers(api, transport)


class _Servers(RankServers):
    def __init__(self, api: httpx.AsyncClient, transport: httpx.AsyncBaseTransport) -> None:
        self.origins = {}
        self._api = api
        self._transport = transport

    async def watch(self) -> None:
        while True:
            with contextlib.suppress(EngineError):
                await self._refresh()
            await asyncio.sleep(LOOK_SECONDS)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if request.url.path == "/metrics" and self.origins:
            return await self._metrics(request)
        if request.url.path == "/scale_elastic_ep":
            return await self._scale(request)
        return await self._transport.handle_async_request(request)

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def _refresh(self) -> list[_Rank]:
        ranks = (await _read(self._api)).ranks
        self.origins = {
            number: _origin(rank, ranks[0])
            for number, rank in enumerate(ranks)
            if rank.alive and rank.listens
        }
        return ranks

    async def _ask(self, origin: str, request: httpx.Request) -> httpx.Response:
        copy = httpx.Request(
            request.method,
            origin + request.url.path,
            headers=request.headers,
            content=request.content,
            extensions=request.extensions,
        )
        response = await self._transport.handle_async_request(copy)
        return httpx.Response(response.status_code, content=await response.aread())

    async def _metrics(self, request: httpx.Request) -> httpx.Response:
        origins, lines = self.origins, list[str]()
        pages = await asyncio.gather(*(self._ask(each, request) for each in origins.values()))
        for number, page in zip(origins, pages, strict=True):
            if not page.is_success:
                return page
            # After a growth, each also lists the other ranks, at 0.
            lines += (line for line in page.text.splitlines() if f'engine="{number}"' in line)
        return httpx.Response(HTTPStatus.OK, text="\n".join([*lines, ""]))

    async def _scale(self, request: httpx.Request) -> httpx.Response:
        """Every rank must be called at once, and new ones started while the calls are open."""
        size, ranks = json.loads(request.content)["new_data_parallel_size"], await self._refresh()
        # After a restart of the sidecar, those that are joining are listed already.
        called = [rank for rank in ranks if rank.listens or rank.size != size]
        calls = [asyncio.create_task(self._ask(_origin(r, ranks[0]), request)) for r in called]
        try:
            if size > len(ranks) and not (await asyncio.wait(calls, timeout=REFUSAL_SECONDS))[0]:
                await self._set_size(size)
            for call in asyncio.as_completed(calls):
                if not ((response := await call).is_success or _RETIRED in response.content):
                    return response
        finally:
            for each in calls:
                each.cancel()
        await self._set_size(size)
        await self._refresh()
        return httpx.Response(HTTPStatus.OK)

    async def _set_size(self, size: int) -> None:
        if not (await self._api.post("/size", json={"size": size})).raise_for_status().json():
            raise EngineError(f"the engine's pods have no room for {size} ranks")


def _origin(rank: _Rank, first: _Rank) -> str:
    host = "127.0.0.1" if rank.agent == first.agent else rank.ip
    return f"http://{names.host_port(host, names.ENGINE_PORT + rank.slot)}"


async def _read(api: httpx.AsyncClient) -> _Table:
    try:
        response = await api.post("/table", json={})
        return _Table.model_validate_json(response.raise_for_status().content)
    except (httpx.HTTPError, ValidationError) as error:
        raise EngineError(f"cannot read the ranks from their agent: {error!r}") from error
