"""custom.metrics.k8s.io/v1beta2. It asks the sidecars directly, so any replica can answer."""

import asyncio
from http import HTTPStatus

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from llmscaler.api import names, sidecar
from llmscaler.api.base import Json
from llmscaler.api.sidecar import SidecarState
from llmscaler.kube import kinds
from llmscaler.kube.client import Kube, KubeError, or_none
from llmscaler.kube.kinds import PODS
from llmscaler.kube.objects import timestamp
from llmscaler.metrics_api import values
from llmscaler.metrics_api.values import METRICS, Leader, Metric, MissingError
from llmscaler.state import parse

GROUP, VERSION = names.METRICS_GROUP, "v1beta2"
LLM_DEPLOYMENTS = f"{names.PLURAL}.{names.GROUP}"
SIDECAR_TIMEOUT = aiohttp.ClientTimeout(total=2)


def failure(status: int, message: str) -> web.Response:
    reason = HTTPStatus(status).phrase.replace(" ", "")
    body = {"status": "Failure", "code": status, "reason": reason, "message": message}
    return web.json_response({"kind": "Status", "apiVersion": "v1", **body}, status=status)


class Routes:
    def __init__(self, kube: Kube, session: aiohttp.ClientSession) -> None:
        self._kube = kube
        self._session = session

    def add_to(self, app: web.Application) -> None:
        root = f"/apis/{GROUP}/{VERSION}"
        scoped = root + "/namespaces/{namespace:[a-z0-9-]+}"
        app.middlewares.append(_as_status)
        app.router.add_get(root, self._discovery)
        app.router.add_get(scoped + "/pods/{name}/{metric}", self._pods)
        app.router.add_get(
            f"{scoped}/{LLM_DEPLOYMENTS}/{{name:[a-z0-9-]+}}/{{metric}}", self._deployment
        )

    async def _discovery(self, _: web.Request) -> web.Response:
        about = {
            "singularName": "",
            "namespaced": True,
            "kind": "MetricValueList",
            "verbs": ["get"],
        }
        resources = [
            {"name": f"{k}/{m}", **about} for k in ("pods", LLM_DEPLOYMENTS) for m in METRICS
        ]
        resources.append({"name": f"{LLM_DEPLOYMENTS}/{names.NEEDED_METRIC}", **about})
        head = {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": f"{GROUP}/{VERSION}"}
        return web.json_response({**head, "resources": resources})

    async def _deployment(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if request.match_info["metric"] == names.NEEDED_METRIC:
            found = self._kube.get(kinds.LLM_DEPLOYMENTS, request.match_info["namespace"], name)
            needed = values.replicas_needed((await or_none(found) or {}).get("status", {}))
            return _reply(request, names.API_VERSION, names.KIND, {name: needed})
        metric = _metric(request)
        leaders = await self._leaders(request, f"{names.DEPLOYMENT_LABEL}={name}")
        value = values.of_deployment(metric, leaders, await self._queued(request, name))
        return _reply(request, names.API_VERSION, names.KIND, {name: value})

    async def _pods(self, request: web.Request) -> web.Response:
        metric, namespace = _metric(request), request.match_info["namespace"]
        selector = ",".join(filter(None, (names.ENGINE_LABEL, request.query.get("labelSelector"))))
        listed, _ = await self._kube.list(PODS, namespace, selector)
        pods = [
            pod for pod in listed if request.match_info["name"] in ("*", pod["metadata"]["name"])
        ]
        engine_of = {
            p["metadata"]["name"]: p["metadata"]["labels"][names.ENGINE_LABEL] for p in pods
        }
        engines = f"{names.ENGINE_LABEL} in ({','.join(set(engine_of.values()))})"
        states = {leader.name: leader.state for leader in await self._leaders(request, engines)}
        deployments = {pod["metadata"]["labels"].get(names.DEPLOYMENT_LABEL) for pod in pods}
        per_rank = {
            each: await self._queued_per_rank(request, each) for each in deployments if each
        }
        found = {}
        for pod in pods:
            name, ip = pod["metadata"]["name"], pod["status"].get("podIP")
            state = states.get(engine_of[name])
            share = per_rank.get(pod["metadata"]["labels"].get(names.DEPLOYMENT_LABEL), 0)
            # The HPA has rules of its own for a pod that is left out.
            if (value := values.of_pod(metric, ip, state)) is not None:
                # The pods of an engine with several nodes each have a part of its requests.
                parts = parse.revision_of(pod).nodes if metric.is_count else 1
                found[name] = (value + share * values.serving_ranks(state, ip)) / parts
        if not found:
            raise MissingError("none of these pods reports it")
        return _reply(request, "v1", "Pod", found)

    async def _queued(self, request: web.Request, deployment: str) -> int | None:
        namespace = request.match_info["namespace"]
        pods, _ = await self._kube.list(PODS, namespace, f"{names.BALANCER_LABEL}={deployment}")
        balancers = await asyncio.gather(*map(self._ask, pods))
        return values.queued(_metric(request), balancers) if balancers else None

    async def _queued_per_rank(self, request: web.Request, deployment: str) -> float:
        if not (queued := await self._queued(request, deployment)):
            return 0
        leaders = await self._leaders(request, f"{names.DEPLOYMENT_LABEL}={deployment}")
        return queued / max(sum(values.serving_ranks(each.state) for each in leaders), 1)

    async def _leaders(self, request: web.Request, selector: str) -> list[Leader]:
        namespace = request.match_info["namespace"]
        pods, _ = await self._kube.list(PODS, namespace, f"{selector},{names.ROLE_LABEL}=leader")
        return await asyncio.gather(*map(self._ask, pods))

    async def _ask(self, pod: Json) -> Leader:
        metadata, status = pod["metadata"], pod["status"]
        running = status.get("phase") == "Running" and "deletionTimestamp" not in metadata
        # Open or closed: a pod whose gate has closed may still be finishing requests.
        gated = any(each["type"] == names.GATE for each in status.get("conditions", []))
        return Leader(metadata["name"], running and gated, await self._state(status.get("podIP")))

    async def _state(self, ip: str | None) -> SidecarState | None:
        if ip is None:
            return None
        url = f"http://{names.host_port(ip, names.CONTROL_PORT)}{sidecar.STATE_PATH}"
        try:
            async with self._session.get(
                url, timeout=SIDECAR_TIMEOUT, raise_for_status=True, allow_redirects=False
            ) as reply:
                return SidecarState.model_validate_json(await reply.read())
        except (aiohttp.ClientError, TimeoutError, ValidationError):
            return None


@web.middleware
async def _as_status(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except MissingError as error:
        return failure(
            HTTPStatus.NOT_FOUND, f"no value for {request.match_info['metric']}: {error}"
        )
    except KubeError as error:
        ours = error.status != HTTPStatus.BAD_REQUEST
        return failure(
            HTTPStatus.SERVICE_UNAVAILABLE if ours else HTTPStatus.BAD_REQUEST, str(error)
        )


def _metric(request: web.Request) -> Metric:
    if metric := METRICS.get(request.match_info["metric"]):
        return metric
    raise MissingError(f"the metrics are {', '.join(METRICS)}, and {names.NEEDED_METRIC}")


def _reply(
    request: web.Request, version: str, kind: str, by_name: dict[str, float]
) -> web.Response:
    about = {"apiVersion": version, "kind": kind, "namespace": request.match_info["namespace"]}
    items = [
        {
            "describedObject": {**about, "name": name},
            "metric": {"name": request.match_info["metric"]},
            "timestamp": timestamp(),
            "value": f"{round(value * 1000)}m",
        }
        for name, value in by_name.items()
    ]
    head = {"kind": "MetricValueList", "apiVersion": f"{GROUP}/{VERSION}", "metadata": {}}
    return web.json_response({**head, "items": items})
