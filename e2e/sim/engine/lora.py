"""The routes that load LoRA adapters. A source that starts with "missing" is not found."""

import asyncio

from aiohttp import web

from e2e.sim.engine.wire import ApiError, read_json


class Adapters:
    def __init__(self, base_names: list[str], load_seconds: float) -> None:
        self.sources: dict[str, str] = {}
        self._base_names = base_names
        self._load_seconds = load_seconds

    async def load(self, request: web.Request) -> web.Response:
        body = await read_json(request)
        name, source = body["lora_name"], body["lora_path"]
        if name in self._base_names or (name in self.sources and not body.get("load_inplace")):
            raise ApiError(400, f"The name '{name}' is taken.", "InvalidUserInput")
        if source.startswith("missing"):
            raise ApiError(404, f"No adapter found for {source}", "NotFoundError")
        await asyncio.sleep(self._load_seconds)
        self.sources[name] = source
        return web.Response(text="Success")

    async def unload(self, request: web.Request) -> web.Response:
        if self.sources.pop((await read_json(request))["lora_name"], None) is None:
            raise ApiError(404, "The lora adapter cannot be found.", "NotFoundError")
        return web.Response(text="Success")
