"""The HTTP application: routes, API key, scaling gate and error shapes."""

import os

from aiohttp import web
from aiohttp.typedefs import Handler

from e2e.sim.engine.core import Engine
from e2e.sim.engine.elastic import Resizer
from e2e.sim.engine.external import ExternalResizer
from e2e.sim.engine.inference import Inference
from e2e.sim.engine.profile import Profile
from e2e.sim.engine.wire import ApiError, json_reply

MAX_BODY_BYTES = 1 << 30
SCALING = {"error": "The model is currently scaling. Please try again later."}
RETIRED = {"error": "This data-parallel rank has been retired and is awaiting shutdown."}


class Api:
    def __init__(self, engine: Engine, profile: Profile) -> None:
        self._engine = engine
        self._profile = profile
        self._inference = Inference(engine, profile)
        is_external = engine.flags.data_parallel_rank is not None
        self.resizer = (ExternalResizer if is_external else Resizer)(engine, profile)
        self._load = 0

    def application(self) -> web.Application:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            if (refusal := self._refusal(request)) is not None:
                return refusal
            return await _with_error_bodies(request, handler)

        app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
        app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/ping", self._health),
                web.post("/ping", self._health),
                web.get("/version", self._version),
                web.get("/load", self._server_load),
                web.get("/metrics", self._metrics),
                web.post("/detokenize", self._inference.detokenize),
                web.get("/v1/models", self._inference.models),
                web.post("/v1/embeddings", self._counted(self._inference.embeddings)),
            ]
        )
        if self._engine.flags.runner != "pooling":
            app.add_routes(
                [
                    web.post("/v1/completions", self._counted(self._inference.completions)),
                    web.post("/v1/chat/completions", self._counted(self._inference.chat)),
                ]
            )
            if self._profile.can_resize:
                app.router.add_post("/scale_elastic_ep", self.resizer.scale)
                app.router.add_post("/is_scaling_elastic_ep", self.resizer.is_scaling)
        if self._engine.flags.enable_lora and os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            app.router.add_post("/v1/load_lora_adapter", self._inference.adapters.load)
            app.router.add_post("/v1/unload_lora_adapter", self._inference.adapters.unload)
        return app

    def _refusal(self, request: web.Request) -> web.Response | None:
        if self.resizer.gate_shut and request.path not in self._profile.paths_past_the_gate:
            return json_reply(RETIRED if self.resizer.is_retired else SCALING, 503)
        keys = self._engine.flags.api_key
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and key in keys
        if keys and request.path.startswith("/v1") and not has_key:
            return json_reply({"error": "Unauthorized"}, 401)
        return None

    def _counted(self, handler: Handler) -> Handler:
        async def counted(request: web.Request) -> web.StreamResponse:
            self._load += 1
            try:
                return await handler(request)
            finally:
                self._load -= 1

        return counted

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(status=503 if self._engine.dead.is_set() else 200)

    async def _version(self, request: web.Request) -> web.Response:
        return json_reply({"version": self._profile.version})

    async def _server_load(self, request: web.Request) -> web.Response:
        tracked = self._engine.flags.enable_server_load_tracking
        return json_reply({"server_load": self._load if tracked else 0})

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=1.0.0; charset=utf-8"}
        return web.Response(body=self._engine.metrics.render(), headers=headers)


async def _with_error_bodies(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return json_reply(error.body, error.status)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        return json_reply({"detail": error.reason}, error.status)
