"""The Ray cluster under an elastic engine: how it starts, and where it put the ranks."""

import json
import re

import httpx

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.sidecar import Placement
from llmscaler.engines.base import POD_IP, UNREADABLE, EngineError
from llmscaler.engines.runtimes.base import RankServers
from llmscaler.protocol.topology import Topology

_RANK_GROUP = re.compile(r"dp_rank_(\d+)")
# On loopback only: it also accepts jobs, which is to say that it runs code.
_DASHBOARD = f"http://127.0.0.1:{names.RAY_DASHBOARD_PORT}"


class Ray:
    name = "Ray"
    token_env = "RAY_AUTH_TOKEN"
    followers_run_the_engine = False

    def api_url(self, pod_ip: str) -> str:
        return _DASHBOARD

    def leader_arguments(self, topology: Topology, command: list[str]) -> list[str]:
        head = [
            *_start(topology.gpus_per_pod),
            "--head",
            f"--port={names.RAY_PORT}",
            # Asked for by name, so that a Ray without one fails instead of going on.
            "--include-dashboard=true",
            "--dashboard-host=127.0.0.1",
            f"--dashboard-port={names.RAY_DASHBOARD_PORT}",
            "--disable-usage-stats",
        ]
        return [
            f"--first={json.dumps(head)}",
            f"--ray-dashboard={_DASHBOARD}",
            # vLLM places its ranks once, at start, and fails if their GPUs have not joined yet.
            f"--await-gpus={topology.gpus_at_launch}",
            *("--", *command),
        ]

    def follower_arguments(
        self, topology: Topology, leader_ip: str, command: list[str]
    ) -> list[str]:
        join = join_command(leader_ip, topology.gpus_per_pod)
        return [f"--await-address={_address(leader_ip)}", "--", *join]

    def env(self, leader_ip: str) -> dict[str, str]:
        return {
            "RAY_AUTH_MODE": "token",
            "RAY_ADDRESS": _address(leader_ip),
            # Or Ray kills a worker, and so the engine, when other pods fill the node's memory.
            "RAY_memory_monitor_refresh_ms": "0",
        }

    async def read_placement(self, api: httpx.AsyncClient, *, lingering: bool = False) -> Placement:
        """vLLM has no route that tells its size, and rank order is not pod order: ask Ray."""
        try:
            # Before the groups, or a rank that is being added could be taken for a removed one.
            actors = await _rows(api, "actors", state="ALIVE") if lingering else []
            groups = await _rows(api, "placement_groups", state="CREATED")
            nodes = await _rows(api, "nodes", state="ALIVE")
            ips = {node["node_id"]: node["node_ip"] for node in nodes}
            holders = {
                int(match[1]): ips[group["bundles"][0]["node_id"]]
                for group in groups
                if (match := _RANK_GROUP.fullmatch(group["name"]))
            }
            return Placement(
                # A gap in the ranks means that they are being placed, and half is no answer.
                rank_ips=[holders[rank] for rank in range(len(holders))],
                node_ips=sorted(ips.values()),
                gpus=int(sum(node["resources_total"].get("GPU", 0) for node in nodes)),
                lingering_ips=_lingering(actors, groups, ips),
            )
        except (httpx.HTTPError, *UNREADABLE) as error:
            raise EngineError(f"cannot read the ranks from Ray: {error!r}") from error

    def rank_servers(
        self, api: httpx.AsyncClient, transport: httpx.AsyncBaseTransport
    ) -> RankServers | None:
        return None

    async def read_dead_ranks(self, api: httpx.AsyncClient) -> dict[int, str]:
        try:
            if not (actors := await _rows(api, "actors", state="DEAD")):
                return {}
            # A group whose node is lost is no longer CREATED.
            groups = await _rows(api, "placement_groups", state="REMOVED", predicate="!=")
            ranks = {
                group["placement_group_id"]: int(match[1])
                for group in groups
                if (match := _RANK_GROUP.fullmatch(group["name"]))
            }
            return {
                rank: f"the {actor['class_name']} of rank {rank} has died"
                for actor in actors
                if (rank := ranks.get(actor.get("placement_group_id"))) is not None
            }
        except (httpx.HTTPError, *UNREADABLE) as error:
            raise EngineError(f"cannot read the actors from Ray: {error!r}") from error


def join_command(leader_ip: str, gpus: int) -> list[str]:
    return [*_start(gpus), f"--address={_address(leader_ip)}", "--block"]


def _start(gpus: int) -> list[str]:
    # Each rank also reserves one CPU in Ray's books, whatever the container's limit is.
    return [
        "ray",
        "start",
        f"--node-ip-address={POD_IP}",
        f"--num-gpus={gpus}",
        f"--num-cpus={gpus}",
    ]


def _address(leader_ip: str) -> str:
    return names.host_port(leader_ip, names.RAY_PORT)


def _lingering(actors: list[Json], groups: list[Json], ips: dict[str, str]) -> list[str]:
    live = {None, "", *(group.get("placement_group_id") for group in groups)}
    left = {actor["node_id"] for actor in actors if actor.get("placement_group_id") not in live}
    return sorted(ip for node, ip in ips.items() if node in left)


async def _rows(
    dashboard: httpx.AsyncClient, kind: str, state: str, predicate: str = "="
) -> list[Json]:
    # Removed groups and dead nodes stay listed, and would fill the default limit of 100.
    query = {"filter_keys": "state", "filter_predicates": predicate, "filter_values": state}
    response = await dashboard.get(
        f"/api/v0/{kind}", params={**query, "detail": "true", "limit": "10000"}
    )
    rows: list[Json] = response.raise_for_status().json()["data"]["result"]["result"]
    return rows
