"""Real vLLM, started as a Python module, gets adapters and a new API key while it runs."""

import asyncio
from pathlib import Path

import openai
import pytest

from e2e.real.build import MODEL_PATH, build_vllm_image
from e2e.real.test_scale_down import FLAGS, START_SECONDS
from e2e.scenarios.steps import identities, stalled
from e2e.scenarios.test_keys_and_adapters import KEYED, adapters, store_key

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.needs.with_args(build_vllm_image),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

MODULE = ["python3", "-m", "vllm.entrypoints.openai.api_server"]
# The image has no compiler.
ENV = {"TORCHDYNAMO_DISABLE": "1", "VLLM_USE_V2_MODEL_RUNNER": "0"}
WRITE = "import scripted as s; s.write_adapter(s.Path('/model'), s.Path('/adapters/tuned'))"


def with_an_adapter(image):
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in ("script", "adapters")]
    writer = {"name": "write", "image": image, "command": ["python3", "-c", WRITE]}
    volumes = [
        {"name": "script", "configMap": {"name": "script"}},
        {"name": "adapters", "emptyDir": {}},
    ]
    return {
        "spec": {
            "initContainers": [writer | {"workingDir": "/script", "volumeMounts": mounts}],
            "containers": [{"name": "engine", "volumeMounts": mounts}],
            "volumes": volumes,
        }
    }


async def text(url, model, key="old", tokens=8):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
        reply = await client.completions.create(
            model=model,
            prompt="Once upon a time",
            temperature=0,
            max_tokens=tokens,
            extra_body={"min_tokens": tokens},
        )
    assert reply.usage.completion_tokens == tokens
    return reply.choices[0].text


async def test_adapters_and_the_key_change_with_no_restart(space, image):
    script = Path(__file__).with_name("scripted.py")
    await space.kubectl("create", "configmap", "script", f"--from-file={script}")
    await store_key(space, "old")
    env = [{"name": name, "value": value} for name, value in ENV.items()]
    await space.deploy(
        "llm",
        model=MODEL_PATH,
        engine={"image": image, "command": MODULE, "args": FLAGS, "env": env, **KEYED},
        gpu={"perRank": 0},
        lora=adapters(first="/adapters/tuned"),
        podTemplate=with_an_adapter(image),
    )
    await space.settled("llm", 1, START_SECONDS)
    url, before = await space.url("llm"), identities(space)
    tuned = await text(url, "first")
    assert tuned != await text(url, MODEL_PATH)

    await store_key(space, "new")
    long = asyncio.create_task(text(url, "first", tokens=200))
    await asyncio.sleep(1)
    await space.change("llm", lora=adapters(second="/adapters/tuned", bad="/adapters"))
    assert "serves without bad" in await stalled(space, "AdapterFailed")
    assert (await long).startswith(tuned)
    await space.change("llm", lora=adapters(second="/adapters/tuned"))
    await space.settled("llm", 1)
    with pytest.raises(openai.NotFoundError):
        await text(url, "first")
    await space.until(lambda: len(space.deployments["llm"]["status"]["apiKeys"]) == 2)
    assert [await text(url, "second", key) for key in ("old", "new")] == [tuned] * 2
    with pytest.raises(openai.AuthenticationError):
        await text(url, "second", "wrong")
    assert identities(space) == before
