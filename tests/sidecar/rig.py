"""A whole sidecar on a loopback address of its own, in front of an engine that the test steers."""

import asyncio
import json
import random

import aiohttp
from aiohttp import web

from llmscaler.api.sidecar import HOOK_HEADER, Intent, SidecarConfig, SidecarState
from llmscaler.api.signing import Signer
from llmscaler.sidecar import main
from llmscaler.sidecar.pod import PodEnv

SCALING = {"error": "The model is currently scaling. Please try again later."}
FIXED_REPLIES = {"/v1/models": {"data": [{"id": "m"}]}, "/v1/rerank": {"results": [{"index": 0}]}}


async def eventually(check, seconds=20):
    async with asyncio.timeout(seconds):
        while True:
            try:
                result = check()
                if result := (await result if asyncio.iscoroutine(result) else result):
                    return result
            except aiohttp.ClientConnectionError:
                pass
            await asyncio.sleep(0.02)


class Engine:
    """/v1/chat/completions streams until `finish` is set; /v1/embeddings echoes."""

    def __init__(self):
        self.works, self.gate_shut, self.size, self.gpus = True, False, 2, 4
        self.finish, self.prepared, self.committed = (asyncio.Event() for _ in range(3))
        self.thawed, self.tokens, self.probes = asyncio.Event(), None, 0
        self.thawed.set()
        self.running, self.failure_status = 0, 500
        self.routes = {
            "/metrics": self.metrics,
            "/version": self.tell_version,
            "/v1/completions": self.complete,
            "/v1/chat/completions": self.stream,
            "/scale_elastic_ep": self.scale,
        }
        self.paths, self.resizes, self.open, self.scale_status = [], [], 0, 200
        self.version, self.ranks_asked_for, self.actors = "0.33.0", [], []
        self.joining, self.dead_ranks = 0, []

    async def handle(self, request):
        self.paths.append(request.raw_path)
        if request.path.startswith("/api/v0"):
            return self.ray_rows(request.path, request.query["filter_values"])
        if self.gate_shut:
            return web.json_response(SCALING, status=503)
        if request.path in self.routes:
            return await self.routes[request.path](request)
        if fixed := FIXED_REPLIES.get(request.path):
            return web.json_response(fixed)
        kept = {
            k: v for k, v in request.headers.items() if k in ("Content-Encoding", "Authorization")
        }
        return web.Response(body=await request.content.read(), headers=kept)

    async def tell_version(self, _):
        return web.json_response({"version": self.version})

    async def metrics(self, _):
        if self.tokens:
            tokens = f"vllm:generation_tokens_total {next(self.tokens)}\n"
            return web.Response(text=f"{tokens}vllm:num_requests_running {self.running}\n")
        waiting = f'vllm:num_requests_waiting{{engine="0"}} {min(self.open, 1)}\n'
        return web.Response(text=waiting + 'vllm:kv_cache_usage_perc{engine="0"} 0.25\n')

    async def complete(self, _):
        self.probes += 1
        try:
            await self.thawed.wait()
        finally:
            self.probes -= 1
        if not self.works:
            return web.json_response({"error": "dead"}, status=self.failure_status)
        return web.json_response({"choices": [{"finish_reason": "length"}]})

    async def stream(self, request):
        self.ranks_asked_for.append(request.headers.get("X-data-parallel-rank"))
        finish = self.finish
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"first\n")
        self.open += 1
        try:
            await finish.wait()
        finally:
            self.open -= 1
        if "crash" in request.query:
            request.transport.abort()
        else:
            await response.write(b"last\n")
        return response

    async def scale(self, request):
        size = (await request.json())["new_data_parallel_size"]
        self.resizes.append((size, self.open))
        if self.scale_status != 200:
            return web.json_response({"error": {"message": "no"}}, status=self.scale_status)
        await self.prepared.wait()
        self.gate_shut = True
        await self.committed.wait()
        self.gate_shut, self.size = False, size
        return web.json_response({})

    def ray_rows(self, path, state):
        rows = [
            {"node_id": str(n), "node_ip": f"127.9.9.{n}", "resources_total": {"GPU": 1.0}}
            for n in range(self.gpus)
        ]
        if path.endswith("groups"):
            ranks = reversed(range(self.size + self.joining))
            rows = [
                {"name": f"dp_rank_{n}", "placement_group_id": n, "bundles": [{"node_id": str(n)}]}
                for n in ranks
            ]
        if path.endswith("actors"):
            dead = [{"class_name": "Worker", "placement_group_id": n} for n in self.dead_ranks]
            rows = dead if state == "DEAD" else self.actors
        return web.json_response({"data": {"result": {"result": rows}}})


class Sidecar:
    def __init__(self, folder, session, pod_ip=None):
        self.ip = "127." + ".".join(str(random.SystemRandom().randint(1, 254)) for _ in range(3))
        self.url, self.control = f"http://{self.ip}:8000", f"http://{self.ip}:8100"
        self.engine, self.signer, self.sigterm = Engine(), Signer(), asyncio.Event()
        self.folder, self.session, self.serial, self.pod_ip = folder, session, 0, pod_ip

    async def start(self, stack, api_key="key", uid="uid", **config):
        self.uid = uid
        self.runner = web.ServerRunner(
            web.Server(self.engine.handle, handler_cancellation=True, auto_decompress=False),
            shutdown_timeout=0.01,
        )
        await self.runner.setup()
        stack.push_async_callback(self.runner.cleanup)
        self.site = web.TCPSite(self.runner, self.ip, 8200)
        await self.site.start()
        (self.folder / self.ip).mkdir()
        (self.folder / f"{self.ip}.pem").write_text(self.signer.public_pem)
        fields = {
            "deployment": "qwen",
            "engine": "vllm",
            "drain": {},
            "health": {},
            "hold_seconds": 60,
            "hook_token": "hook",
            "launcher_path": str(self.folder / self.ip / "launcher.py"),
            "public_key_path": str(self.folder / f"{self.ip}.pem"),
        }
        url = f"http://{self.ip}:8200"
        pod = PodEnv(
            self.pod_ip or self.ip,
            self.uid,
            self.ip,
            api_key=api_key,
            engine_url=url,
            runtime_url=url,
        )
        self.run = lambda: main.run(SidecarConfig(**fields | config), pod, self.sigterm)
        self.task = asyncio.create_task(self.run())
        stack.push_async_callback(self.kill)
        await eventually(self.state)

    async def kill(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    async def restart(self):
        await self.kill()
        self.task = asyncio.create_task(self.run())
        return await eventually(self.state)

    async def state(self):
        async with self.session.get(f"{self.control}/state") as reply:
            return SidecarState.model_validate_json(await reply.read())

    async def reaches(self, check):
        async def look():
            return check(state := await self.state()) and state

        return await eventually(look)

    async def ready(self):
        async with self.session.get(f"{self.control}/ready") as reply:
            return reply.ok

    async def put(self, headers):
        async with self.session.put(f"{self.control}/intent", headers=headers) as reply:
            return reply.status

    async def intend(self, **fields):
        self.serial += 1
        intent = Intent(serial=self.serial, **fields).to_dict()
        assert await self.put(self.signer.headers(self.uid, {"intent": intent})) == 204

    async def watch(self):
        stream = await self.session.get(
            f"{self.control}/watch", headers=self.signer.headers(self.uid)
        )
        assert "intent" in json.loads(await stream.content.readline())
        return stream

    async def pre_stop(self, token="hook"):
        async with self.session.get(
            f"{self.control}/pre-stop", headers={HOOK_HEADER: token}
        ) as reply:
            return reply.status

    async def open_stream(self, query="", prompt=""):
        url = f"{self.url}/v1/chat/completions{query}"
        reply = await self.session.post(url, json={"prompt": prompt})
        assert await reply.content.readline() == b"first\n"
        return reply

    async def echo(self, data=b"hello", **options):
        async with self.session.post(f"{self.url}/v1/embeddings", data=data, **options) as reply:
            return reply.status, await reply.read(), reply.headers

    async def first_held_echo(self, held_by=None):
        """A resize shows in the state before it holds requests back, so some may still pass."""

        async def is_held():
            request = asyncio.create_task(self.echo())
            await (held_by or self).reaches(lambda state: request.done() or state.load.queued == 1)
            if not request.done():
                return request
            assert request.result()[0] == 200
            return None

        return await eventually(is_held)
