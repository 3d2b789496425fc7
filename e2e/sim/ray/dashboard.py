"""Ray's state API."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from e2e.sim.ray.gcs import Gcs, Group, Node

DEFAULT_LIMIT = 100
MAX_LIMIT = 10_000
HEALTH_PATH = "/api/gcs_healthz"

Row = dict[str, Any]


async def start(gcs: Gcs, host: str, port: int) -> None:
    @web.middleware
    async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
        _check_token(request, gcs.token)
        return await handler(request)

    tables: dict[str, Callable[[bool], list[Row]]] = {
        "nodes": lambda detail: [_node(node, detail) for node in gcs.nodes],
        "placement_groups": lambda detail: [_group(g, detail) for g in gcs.groups.values()],
        "actors": lambda detail: [row for g in gcs.groups.values() for row in _actors(g, detail)],
    }
    app = web.Application(middlewares=[authenticate])
    app.router.add_get(HEALTH_PATH, _health)
    for name, rows in tables.items():
        app.router.add_get(f"/api/v0/{name}", partial(_list, rows))
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, host, port).start()


def _check_token(request: web.Request, token: str | None) -> None:
    sent = request.headers.get("Authorization") or request.headers.get("X-Ray-Authorization")
    if token is None:
        if sent:
            raise web.HTTPUnauthorized(text="A token was sent but authentication is disabled")
    elif request.path != HEALTH_PATH:
        if not sent:
            raise web.HTTPUnauthorized(text="Unauthorized: Missing authentication token")
        if sent != f"Bearer {token}":
            raise web.HTTPForbidden(text="Forbidden: Invalid authentication token")


async def _health(request: web.Request) -> web.Response:
    return web.Response(text="success")


async def _list(table: Callable[[bool], list[Row]], request: web.Request) -> web.Response:
    query = request.query
    rows = table(query.get("detail", "").lower() in ("true", "1"))
    kept = sorted(rows, key=lambda row: next(iter(row.values())))  # by id, so not by age
    try:
        if (limit := int(query.get("limit", DEFAULT_LIMIT))) > MAX_LIMIT:
            raise ValueError(f"Given limit {limit} exceeds the supported limit {MAX_LIMIT}.")
        columns = (query.getall(f"filter_{part}", []) for part in ("keys", "predicates", "values"))
        for key, predicate, value in zip(*columns, strict=True):
            kept = [row for row in kept if _matches(row, key, predicate, value)]
    except ValueError as error:
        refusal = {"result": False, "msg": str(error), "data": {"result": None}}
        return web.json_response(refusal, status=400)
    page = {
        "total": len(rows),
        "num_after_truncation": len(rows),
        "num_filtered": len(kept),
        "result": kept[:limit],
        "partial_failure_warning": "",
        "warnings": None,
    }
    return web.json_response({"result": True, "msg": "", "data": {"result": page}})


def _matches(row: Row, key: str, predicate: str, value: str) -> bool:
    if key not in row or predicate not in ("=", "!="):
        raise ValueError(f"Unsupported filter: {key} {predicate} {value}")
    return (str(row[key]).lower() == value.lower()) == (predicate == "=")


def _is_dead(node: Node) -> bool:
    return node.dead_at is not None and node.dead_at <= time.time()


def _node(node: Node, detail: bool) -> Row:
    resources = {"CPU": float(os.cpu_count() or 1), f"node:{node.ip}": 1.0}
    if node.gpus:
        resources["GPU"] = float(node.gpus)
    row = {
        "node_id": node.id,
        "node_ip": node.ip,
        "is_head_node": node.is_head,
        "state": "DEAD" if _is_dead(node) else "ALIVE",
        "state_message": None,
        "node_name": node.ip,
        "resources_total": resources,
        "labels": {"ray.io/node-id": node.id},
    }
    if detail:
        ended_at = node.dead_at if node.dead_at and _is_dead(node) else 0
        row |= {"start_time_ms": int(node.started_at * 1000), "end_time_ms": int(ended_at * 1000)}
    return row


def _group(group: Group, detail: bool) -> Row:
    live_state = "RESCHEDULING" if _is_dead(group.node) else "CREATED"
    row: Row = {
        "placement_group_id": group.id,
        "name": group.name,
        "creator_job_id": group.job_id,
        "state": "REMOVED" if group.removed else live_state,
    }
    if detail:
        needs = [{"GPU": 1.0} for _ in group.gpu_indexes] + [{"CPU": 1.0}]
        row["is_detached"] = False
        row["bundles"] = [
            {
                "bundle_id": {"placement_group_id": group.id, "bundle_index": index},
                "unit_resources": resources,
                "node_id": group.node.id,
            }
            for index, resources in enumerate(needs)
        ]
    return row


def _actors(group: Group, detail: bool) -> Iterator[Row]:
    # Ray marks an actor dead with its group, before the process has gone.
    are_gone = group.removed or _is_dead(group.node)
    for actor_id, class_name, is_dead in (
        (group.core_id, "DPMoEEngineCoreActor", are_gone),
        (group.worker_id, "RayWorkerProc", are_gone or group.worker_exited),
    ):
        row: Row = {
            "actor_id": actor_id,
            "class_name": class_name,
            "state": "DEAD" if is_dead else "ALIVE" if group.pid else "PENDING_CREATION",
            "job_id": group.job_id,
            "name": "",
            "node_id": group.node.id,
            "pid": group.pid,
        }
        if detail:
            row |= {"placement_group_id": group.id, "is_detached": False, "num_restarts": 0}
        yield row
