"""What the proxy lets through to each engine, and where it asks for the API key."""

import asyncio

import aiohttp
import pytest
from yarl import URL

PREFLIGHT = {"Origin": "https://chat.example.com", "Access-Control-Request-Method": "POST"}


async def status(sidecar, path, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with sidecar.session.post(
        URL(sidecar.url + path, encoded=True), headers=headers
    ) as reply:
        return reply.status


@pytest.mark.parametrize(
    ("engine", "guarded", "passive", "hidden"),
    [
        (
            "sglang",
            [
                "/generate",
                "/v1/classify",
                "/v2/embed",
                "/v1/decisions",
                "/api/chat",
                "/v1/videos/a",
            ],
            [
                "/model_info",
                "/get_model_info",
                "/v1/loads",
                "/v1/models/Qwen/Qwen3-0.6B",
                "/api/tags",
            ],
            ["/server_info", "/get_server_info", "/flush_cache", "/abort_request", "/invocations"],
        ),
        (
            "dynamo",
            ["/v1/pooling", "/v1/audio/speech", "/v1/images/generations", "/v1/videos"],
            ["/live", "/v1/models/Qwen%2FQwen3-8B", "/v1/models//model"],
            [
                "/busy_threshold",
                "/engine/control/sleep",
                "/v1/models/../../busy_threshold",
                "/v1/models/a/%2e%2e",
            ],
        ),
        ("custom", ["/v1/audio/speech"], [], ["/slots", "/v1/load_lora_adapter"]),
    ],
)
async def test_inference_needs_the_key_and_admin_routes_are_hidden(
    start_sidecar, engine, guarded, passive, hidden
):
    sidecar = await start_sidecar(engine=engine)
    for path in ["/v1/completions", "/v1/embeddings", *guarded]:
        assert [await status(sidecar, path, key) for key in (None, "no", "key")] == [401, 401, 200]
    for path in ["/health", *passive]:
        assert await status(sidecar, path) == 200
    for path in hidden:
        assert await status(sidecar, path, "key") == 404
    assert not set(hidden) & set(sidecar.engine.paths)


async def test_the_proxy_guards_what_some_release_of_vllm_does_not(sidecar):
    for path in [
        *("/generative_scoring", "/tokenizer_info", "/kv_event_sources"),
        *("/v2/embed", "/cohere/v2/chat", "/inference/v1/generate"),
    ]:
        assert [await status(sidecar, path, key) for key in (None, "key")] == [401, 200]
    for path in ["/v1/systemone", "/v1/decisions", "/v1/completions/derender", "/health_generate"]:
        assert await status(sidecar, path) == 200
    for path in ["/v1/fault_tolerance/apply", "/checkpoint/restore", "/abort_requests"]:
        assert await status(sidecar, path, "key") == 404


@pytest.mark.parametrize("engine", ["sglang", "dynamo"])
async def test_a_websocket_needs_the_key(start_sidecar, engine):
    sidecar = await start_sidecar(engine=engine)
    url = f"{sidecar.url}/v1/realtime"
    with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
        await sidecar.session.ws_connect(url)
    assert "/v1/realtime" not in sidecar.engine.paths
    # This engine answers 200, as it takes no sockets.
    with pytest.raises(aiohttp.WSServerHandshakeError, match="200"):
        await sidecar.session.ws_connect(url, headers={"Authorization": "Bearer key"})


async def test_a_browsers_preflight_needs_no_key_and_carries_nothing(start_sidecar):
    sidecar = await start_sidecar(engine="sglang")

    async def ask(path="/generate", method="OPTIONS", headers=PREFLIGHT, **options):
        url = sidecar.url + path
        async with sidecar.session.request(method, url, headers=headers, **options) as reply:
            return reply.status

    assert await ask() == 200
    assert await ask(data=b"{}") == await ask(data=b"{}", chunked=True) == 401
    assert await ask(headers={}) == await ask(method="POST") == 401
    assert await ask("/flush_cache") == 404


async def test_a_sleeping_model_can_be_looked_up_by_name(start_sidecar):
    activator = await start_sidecar(engine="sglang", served_model="org/m")

    async def get(path):
        async with activator.session.get(URL(activator.url + path, encoded=True)) as reply:
            return await reply.json(content_type=None) if reply.ok else reply.status

    assert (await get("/v1/models/org/m"))["id"] == (await get("/v1/models/org%2Fm"))["id"]
    assert (await get("/api/tags"))["models"][0]["name"] == "org/m"
    assert await get("/v1/models/other") == 404


@pytest.mark.parametrize("engine", ["vllm", "custom"])
async def test_extra_paths_are_plain_text_and_need_the_key(start_sidecar, engine):
    extra = ["/my.plugin", "/jobs/*/result", "/v1/*", "/v1/*/apply"]
    sidecar = await start_sidecar(engine=engine, extra_paths=extra)
    for path in ["/my.plugin", "/my.plugin?a=b", "/jobs/7/result", "/v1/new"]:
        assert [await status(sidecar, path, key) for key in (None, "key")] == [401, 200]
    assert await status(sidecar, "/v1/models") == 200
    for path in [
        *("/myXplugin", "/my.plugin/", "/jobs//result", "/jobs/../result", "/jobs/a/b/result"),
        *("/v1/load_lora_adapter", "/v1/load%5Flora_adapter", "/v1/fault_tolerance/apply"),
    ]:
        assert await status(sidecar, path, "key") == 404


async def test_an_extra_path_wakes_a_sleeping_model(start_sidecar):
    activator = await start_sidecar(served_model="m", extra_paths=["/plugin"])
    sidecar = await start_sidecar(extra_paths=["/plugin"])
    held = asyncio.create_task(status(activator, "/plugin", "key"))
    await activator.reaches(lambda state: state.load.queued == 1)
    await activator.intend(upstreams=[sidecar.ip])
    assert (await held, "/plugin" in sidecar.engine.paths) == (200, True)
