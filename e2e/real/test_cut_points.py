"""Replies of real vLLM are cut after each event, and a real balancer continues them.

With VLLM_URL, it uses a server that `scripted.py` has started instead of a pod.
"""

import asyncio
import os
import uuid
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import openai
import pytest

from e2e.cluster.images import load_image
from e2e.harness.departures import condition
from e2e.harness.namespace import Namespace
from e2e.real.build import MODEL_PATH, build_vllm_image
from e2e.real.cutter import CUT_HEADER, Cutter
from e2e.real.needs import built
from llmscaler.api.sidecar import Balancing
from tests.sidecar.rig import Sidecar

pytestmark = [
    pytest.mark.timeout(3600),
    pytest.mark.needs.with_args(build_vllm_image),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

FLAGS = ["--served-model-name=smol", "--max-model-len=512", "--enforce-eager", "--dtype=float32"]
AT_ONCE = 16
WIDE = "Schnee \u96ea\u304c\u964d\u308b \U0001f600\U0001f680 gr\u00f6\u00dfer"
THINKS = f"<think>Is it \u96ea?\n\nYes.</think>It is {WIDE[:9]} now."
CALLS = {
    "hermes": '<tool_call>\n{"name": "look", "arguments": {"at": "sky"}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=look>\n<parameter=at>\nsky\n</parameter>\n</function>\n"
    "</tool_call>",
}
PARAMETERS = {"type": "object", "properties": {"at": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": PARAMETERS}}]


def chat(text, **fields):
    system = {"role": "system", "content": "A secret."}
    return {"messages": [system, {"role": "user", "content": text}], **fields}


def kinds(tool_parser):
    """A parser looks at the last tag in the prompt to tell whether a reply begins in thought."""
    story = {"prompt": "Once upon a time, there was a", "max_tokens": 10}
    lists = "<say>one, two\nthree\nUse it\nUser: four</say>"
    return {
        "completion": {"prompt": "The capital of France is"},
        "chat": chat("Name three rivers.</think>", max_completion_tokens=10),
        "wide completion": {"prompt": f"<say>{WIDE}</say>", "max_tokens": 60, "logprobs": 1},
        "wide chat": chat(f"<say></think>{WIDE}</say>", logprobs=True, top_logprobs=1),
        "stop strings": {"prompt": lists, "max_tokens": 40, "stop": ["\nUser:", "zzz"]},
        "wide stop string": chat(f"<say></think>{WIDE}</say>", stop="\U0001f600\U0001f680"),
        "n": chat("<say></think>a b \u96ea c</say>", n=2, temperature=0.5),
        "n completions": {"prompt": "<say>a b \u96ea c</say>", "n": 2, "temperature": 0.5},
        "frequency penalty": {"prompt": "la la la la la la", "frequency_penalty": 1.5},
        "repetition penalty": story | {"extra_body": {"repetition_penalty": 1.4, "min_tokens": 6}},
        "ids": story | {"extra_body": {"return_token_ids": True}},
        "LoRA": story | {"model": "tuned", "logprobs": 0},
        "reasoning": chat("<say><think>Is it?\n\nYes.</think>It is now.</say><think>"),
        # Parsers differ in whether the first bytes of a character count as reasoning tokens.
        "wide reasoning": chat(f"<say>{THINKS}</say><think>", stream_options=None),
        "tools": chat(
            f"<say><think>Hm.</think>Let me see.{CALLS[tool_parser]}</say><think>", tools=TOOLS
        ),
    }


@pytest.fixture(params=[("deepseek_r1", "hermes"), ("qwen3", "qwen3_coder")], ids=" ".join)
def parsers(request):
    return request.param


@pytest.fixture
async def vllm(parsers):
    if url := os.environ.get("VLLM_URL"):
        yield url
        return
    load_image(image := built(build_vllm_image))
    flags = [f"--reasoning-parser={parsers[0]}", f"--tool-call-parser={parsers[1]}"]
    container = {
        "name": "engine",
        "image": image,
        "command": ["python", "/script/scripted.py", MODEL_PATH, "--enable-auto-tool-choice"],
        "args": [*FLAGS, *flags],
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 2},
        "volumeMounts": [
            {"name": "script", "mountPath": "/script"},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
    }
    volumes = [
        {"name": "script", "configMap": {"name": "script"}},
        {"name": "shm", "emptyDir": {"medium": "Memory"}},
    ]
    spec = {"containers": [container], "volumes": volumes}
    async with Namespace.create("real") as space:
        script = Path(__file__).with_name("scripted.py")
        await space.kubectl("create", "configmap", "script", f"--from-file={script}")
        await space.apply(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "v"}, "spec": spec}
        )
        await space.until(
            lambda: condition(space.all_pods.get("v", {}), "Ready").get("status") == "True",
            seconds=600,
        )
        yield f"http://{space.all_pods['v']['status']['podIP']}:8000"
        await space.kubectl("delete", "pod", "v")


@pytest.fixture
async def front(vllm, tmp_path):
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession())
        cutter = Cutter(session, vllm)
        *engines, balancer = (Sidecar(tmp_path, session) for _ in range(3))
        for number, each in enumerate(engines):
            each.engine = cutter
            await each.start(stack, api_key=None, uid=f"engine-{number}")
            await each.reaches(lambda state: state.serving)
        await balancer.start(stack, role="Balancer")
        members = {each.ip: each.uid for each in engines}
        limits = {"max_queued_requests": 100, "queue_timeout_seconds": 600}
        await balancer.intend(balancing=Balancing(members=members, move_after_seconds=9, **limits))
        yield balancer.url, cutter


async def read(url, fields, cuts=()):
    """What the client has seen, how many events that took, and the header that cut it."""
    plan = " ".join([uuid.uuid4().hex, *map(str, cuts)])
    usual = {"model": "smol", "temperature": 0, "stream_options": {"include_usage": True}}
    fields = usual | fields | {"stream": True, "extra_headers": {CUT_HEADER: plan}}
    seen, ids, events = {}, set(), 0

    def add(key, value):
        if value:
            seen[key] = seen.get(key, type(value)()) + value

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
        route = client.chat.completions if "messages" in fields else client.completions
        async for chunk in await route.create(**fields):
            data, events = chunk.model_dump(exclude_none=True), events + 1
            ids.add((chunk.id, chunk.created, chunk.model))
            add("usage", chunk.usage and [counts_of(chunk.usage)])
            add("prompt", data.get("prompt_token_ids"))
            for part in data["choices"]:
                index, delta = part.pop("index"), part.pop("delta", {})
                for call in delta.pop("tool_calls", []):
                    delta |= {f"{k} {call['index']}": v for k, v in call["function"].items()}
                logprobs = {f"logprobs {k}": v for k, v in part.pop("logprobs", {}).items()}
                for name, value in (logprobs | part | delta).items():
                    add((index, name), rounded(value))
    assert len(ids) == 1
    return seen, events, plan


def counts_of(usage):
    thought = usage.completion_tokens_details and usage.completion_tokens_details.reasoning_tokens
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens, thought or 0


def rounded(value):
    """A prefill and a decode step add up in different orders."""
    if isinstance(value, list):
        return [rounded(each) for each in value]
    if isinstance(value, dict):
        return {name: rounded(each) for name, each in value.items()}
    return pytest.approx(value, abs=2e-3) if isinstance(value, float) else value


async def test_every_cut_gives_the_uninterrupted_reply(front, vllm, parsers, capsys):
    url, cutter = front
    turns, wrong, counts = asyncio.Semaphore(AT_ONCE), [], {}

    async def cut(name, fields, expected, cuts):
        async with turns:
            try:
                seen, _, plan = await read(url, fields, cuts)
            except openai.APIError as error:
                outcome = f"error: {error.message}"
            else:
                outcome = "exact" if cutter.cuts[plan] else "ended before the cut"
                if seen != expected:
                    outcome = "wrong"
                    differences = {k: (v, expected.get(k)) for k, v in seen.items()}
                    wrong.append(
                        (name, cuts, {k: v for k, v in differences.items() if v[0] != v[1]})
                    )
            counts.setdefault(name, {}).setdefault(outcome, []).append(cuts)

    for name, fields in kinds(parsers[1]).items():
        expected, events, _ = await read(vllm, fields)
        once = [(each,) for each in range(1, events + 2)]
        twice = [(each, 3) for each in range(2, events - 4, 5)]
        await asyncio.gather(*(cut(name, fields, expected, cuts) for cuts in once + twice))
        with capsys.disabled():
            print(f"\n{name}:", {k: len(v) if k == "exact" else v for k, v in counts[name].items()})

    assert wrong == []
    lost = {name for name, each in counts.items() if any("error" in key for key in each)}
    assert lost <= {"tools"}
    assert len(counts["tools"]["exact"]) >= 8
    assert sum(len(each["exact"]) for each in counts.values()) >= 100
