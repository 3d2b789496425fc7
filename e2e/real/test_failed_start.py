"""Real vLLM that cannot start: the status must quote the cause, and not the log's last line."""

import pytest

from e2e.real.build import MODEL_PATH, build_vllm_image

pytestmark = [pytest.mark.timeout(1800), pytest.mark.needs.with_args(build_vllm_image)]

NAME = "smol"
# A crash is reported once it has happened again.
TWO_STARTS_SECONDS = 1200


async def complaint(space, image, *args, env=()):
    engine = {"image": image, "args": ["--enforce-eager", "--dtype=float32", *args], "env": env}
    await space.deploy(NAME, model=MODEL_PATH, engine=engine, gpu={"perRank": 0})

    def message():
        stalled = space.condition(NAME, "Stalled")
        return stalled.get("reason") == "CrashLoop" and stalled["message"]

    return await space.until(message, "the crash to be reported", TWO_STARTS_SECONDS)


async def test_too_small_a_kv_cache(space, image):
    """The core process raises this, and the API server's traceback follows."""
    # The image's 1 GiB of KV cache holds about 23,000 of this model's tokens.
    allow_long = {"name": "VLLM_ALLOW_LONG_MAX_MODEL_LEN", "value": "1"}
    message = await complaint(space, image, "--max-model-len=65536", env=[allow_long])
    assert "ValueError: To serve at least one request" in message
    assert "root cause" not in message


async def test_a_context_longer_than_the_models(space, image):
    """The API server raises this, and pydantic spreads it over several lines."""
    message = await complaint(space, image, "--max-model-len=10000000")
    assert "User-specified max_model_len (10000000) is greater" in message
    assert "input_value" not in message
