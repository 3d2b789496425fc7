"""Serves the custom metrics API behind the API server's aggregation layer."""

import asyncio
import base64
import logging
from http import HTTPStatus

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from llmscaler.common.http_server import listening
from llmscaler.kube import kinds
from llmscaler.kube.client import Kube, KubeError
from llmscaler.metrics_api import routes, tls

log = logging.getLogger(__name__)

REFRESH_SECONDS = 30
RETRY_SECONDS = 1


async def serve(kube: Kube, seed: bytes, host: str, port: int) -> None:
    key = tls.key_from(seed)
    certificate = tls.certificate(key, host)
    front_proxy = tls.FrontProxy(key, certificate)

    @web.middleware
    async def only_the_front_proxy(request: web.Request, handler: Handler) -> web.StreamResponse:
        peer = request.get_extra_info("peercert")
        if not (peer and front_proxy.admits(peer)):
            return routes.failure(HTTPStatus.FORBIDDEN, "only the API server may ask")
        return await handler(request)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        app = web.Application(middlewares=[only_the_front_proxy])
        routes.Routes(kube, session).add_to(app)
        await _exchange_trust(kube, front_proxy, certificate)
        async with listening(app, port, tls=front_proxy.context):
            while True:
                await asyncio.sleep(REFRESH_SECONDS)
                await _exchange_trust(kube, front_proxy, certificate)


async def _exchange_trust(kube: Kube, front_proxy: tls.FrontProxy, certificate: bytes) -> None:
    bundle = base64.b64encode(certificate).decode()
    while True:
        try:
            name = "extension-apiserver-authentication"
            front_proxy.trust((await kube.get(kinds.CONFIG_MAPS, "kube-system", name))["data"])
            entry = await kube.get(kinds.API_SERVICES, None, f"{routes.VERSION}.{routes.GROUP}")
            if entry["spec"].get("caBundle") != bundle:
                await kube.patch(kinds.API_SERVICES, entry, {"spec": {"caBundle": bundle}})
        except KubeError as error:
            log.warning("cannot set up the custom metrics API: %s", error)
        except KeyError:
            log.error("the custom metrics API needs an API server with the aggregation layer on")
        else:
            return
        await asyncio.sleep(RETRY_SECONDS)
