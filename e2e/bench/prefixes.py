"""Conversations of several turns on real vLLM, and the hits that its own counters show."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Sequence
from random import Random

import aiohttp

from e2e.bench.contenders import OURS, PORT
from e2e.bench.results import Figures
from e2e.cluster.images import load_image
from e2e.harness.namespace import Namespace
from e2e.real.build import MODEL_PATH, build_vllm_image
from llmscaler.common.prometheus_text import samples

ENGINES, CONVERSATIONS, AT_ONCE, TURNS = 3, 12, 4, 4
WORDS_PER_TURN, REPLY_TOKENS = 140, 4
WORDS = ("red", "green", "blue", "old", "new", "house", "tree", "river", "stone", "road")
FLAGS = ["--max-model-len=1024", "--enforce-eager", "--dtype=float32"]
START_SECONDS = 900
TIMEOUT = aiohttp.ClientTimeout(total=300)
IMAGE_ENV = "BENCH_VLLM_IMAGE"

PINNED, HITS = "pinned", "% of prompt tokens found in the cache"


def install() -> None:
    """Outside the cluster, which reaches no network."""
    os.environ[IMAGE_ENV] = build_vllm_image()


async def measure() -> Figures:
    load_image(image := os.environ[IMAGE_ENV])
    async with Namespace.create("bench") as space:
        spec = {"engine": {"image": image, "args": FLAGS}, "gpu": {"perRank": 0}, "balancer": {}}
        await space.deploy("smol", model=MODEL_PATH, replicas=ENGINES, **spec)
        await space.settled("smol", ENGINES, START_SECONDS)
        url, dice = await space.url("smol"), Random(0)
        pods = [f"http://{pod['status']['podIP']}:{PORT}" for pod in space.pods("smol").values()]
        targets: dict[str, Callable[[int], str]] = {
            OURS: lambda _: url,
            PINNED: lambda conversation: pods[conversation % ENGINES],
            # As kube-proxy does for each new connection.
            "Service": lambda _: dice.choice(pods),
        }
        figures = {name: {HITS: await _hits(name, each, pods)} for name, each in targets.items()}
        await space.kubectl("delete", "llm", "smol", "--cascade=foreground")
        return figures


async def _hits(seed: str, target: Callable[[int], str], pods: Sequence[str]) -> float:
    turns = asyncio.Semaphore(AT_ONCE)

    async def converse(number: int) -> None:
        dice, messages = Random(f"{seed} {number}"), []
        async with turns:
            for _ in range(TURNS):
                text = " ".join(dice.choices(WORDS, k=WORDS_PER_TURN))
                messages.append({"role": "user", "content": text})
                body = {"messages": messages, "max_tokens": REPLY_TOKENS}
                url = f"{target(number)}/v1/chat/completions"
                async with aiohttp.request("POST", url, json=body, timeout=TIMEOUT) as reply:
                    reply.raise_for_status()
                    answer = (await reply.json())["choices"][0]["message"]["content"]
                messages.append({"role": "assistant", "content": answer})

    before = await _counters(pods)
    await asyncio.gather(*map(converse, range(CONVERSATIONS)))
    counted = await _counters(pods) - before
    return 100 * counted["hits"] / counted["queries"]


async def _counters(pods: Sequence[str]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for pod in pods:
        async with aiohttp.request("GET", f"{pod}/metrics", raise_for_status=True) as reply:
            page = await reply.text()
        for name in ("hits", "queries"):
            found = samples(page, f"vllm:prefix_cache_{name}_total")
            totals[name] += int(sum(sample.value for sample in found))
    return totals
