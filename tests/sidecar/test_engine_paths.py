"""What the proxy lets through to engines that take no API key from a variable."""

import pytest


async def status(sidecar, path, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with sidecar.session.post(sidecar.url + path, headers=headers) as reply:
        return reply.status


@pytest.mark.parametrize(
    ("engine", "guarded", "passive", "hidden"),
    [
        (
            "sglang",
            ["/generate", "/v1/classify"],
            ["/model_info", "/get_model_info", "/v1/loads"],
            ["/server_info", "/get_server_info", "/flush_cache", "/abort_request", "/invocations"],
        ),
        ("dynamo", ["/v1/pooling"], ["/live"], ["/busy_threshold", "/engine/control/sleep"]),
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
