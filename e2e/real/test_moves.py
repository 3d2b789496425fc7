"""A reply of real vLLM is drained from one pod to another, and survives a kill."""

import asyncio

import openai
import pytest

from e2e.harness import faults
from e2e.real.build import MODEL_PATH, build_vllm_image
from e2e.real.test_scale_down import FLAGS, START_SECONDS
from e2e.scenarios.steps import busiest, moves_of

pytestmark = [pytest.mark.timeout(1800), pytest.mark.needs.with_args(build_vllm_image)]

QUESTION = "Write a long story about snow (\u96ea), with many emoji."


async def read(url, has_begun=None):
    text, ids = "", set()
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
        async for chunk in await client.chat.completions.create(
            model=MODEL_PATH,
            messages=[{"role": "user", "content": QUESTION}],
            temperature=0,
            max_tokens=150,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"min_tokens": 150},
        ):
            ids.add(chunk.id)
            for choice in chunk.choices:
                text, finish_reason = text + (choice.delta.content or ""), choice.finish_reason
            if has_begun and len(text) > 40:
                has_begun.set()
    return text, finish_reason, chunk.usage, len(ids)


async def test_a_kill_and_a_drain_leave_the_text_as_it_would_have_been(space, image):
    spec = {"engine": {"image": image, "args": FLAGS}, "gpu": {"perRank": 0}, "balancer": {}}
    await space.deploy("llm", model=MODEL_PATH, replicas=2, drain={"moveAfterSeconds": 0}, **spec)
    await space.settled("llm", 2, START_SECONDS)
    url = await space.url("llm")
    expected = await read(url)
    for cause in ("crash", "drain"):
        await space.settled("llm", 2, START_SECONDS)
        reply = asyncio.create_task(read(url, has_begun := asyncio.Event()))
        await has_begun.wait()
        pod = await busiest(space, 1)
        if cause == "crash":
            await faults.kill_container(space.all_pods[pod], "engine")
        else:
            await space.evict(pod)
        assert await reply == expected
        assert (await moves_of(space))[cause, "continued"] == 1
