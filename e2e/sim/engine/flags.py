"""The command line of `vllm serve`, with the checks that vLLM makes on it."""

import argparse
import importlib.util
import json
import os
import re
import sys
from typing import Any

from e2e.sim.engine.profile import Profile

# Real flags that change nothing here. Any flag not named in this file is refused.
INERT_SWITCHES = (
    "async-scheduling",
    "disable-custom-all-reduce",
    "enable-auto-tool-choice",
    "enable-chunked-prefill",
    "enable-log-requests",
    "enable-prefix-caching",
    "enable-sleep-mode",
    "enforce-eager",
    "disable-uvicorn-access-log",
    "trust-remote-code",
)
INERT_OPTIONS = (
    "all2all-backend",
    "block-size",
    "chat-template",
    "compilation-config",
    "distributed-executor-backend",
    "download-dir",
    "generation-config",
    "hf-overrides",
    "kv-cache-dtype",
    "kv-transfer-config",
    "limit-mm-per-prompt",
    "load-format",
    "max-lora-rank",
    "max-loras",
    "max-num-batched-tokens",
    "quantization",
    "reasoning-parser",
    "revision",
    "seed",
    "speculative-config",
    "tokenizer",
    "tool-call-parser",
    "uvicorn-log-level",
)
SWITCHES = (
    "enable-elastic-ep",
    "enable-eplb",
    "enable-expert-parallel",
    "enable-lora",
    "enable-server-load-tracking",
    "headless",
)
DTYPES = ("auto", "bfloat16", "float", "float16", "float32", "half")
EPLB_FIELDS = {
    "communicator",
    "enable_migration_batching",
    "log_balancedness",
    "log_balancedness_interval",
    "num_redundant_experts",
    "policy",
    "step_interval",
    "use_async",
    "window_size",
}
MODEL_LEN = 32768
# The release that brought each.
NEWER_FLAGS = {"--enable-elastic-ep": 17, "--elastic-ep-max-dp-size": 30, "--eplb-config": 11}


def parse(argv: list[str], profile: Profile) -> argparse.Namespace:
    """Exit with status 2 on a bad flag, and raise ValueError on a bad combination."""
    parser = argparse.ArgumentParser(prog="vllm")
    parser.add_argument("-v", "--version", action="version", version=profile.version)
    _add_serve_flags(parser.add_subparsers(required=True, dest="command").add_parser("serve"))
    words = _normalise(argv)
    for word in words:
        if not profile.since(NEWER_FLAGS.get(word.partition("=")[0], 0)):
            parser.error(f"unrecognized arguments: {word}")
    flags = parser.parse_args(words)

    flags.served_model_name = flags.served_model_name or [flags.model]
    flags.api_key = flags.api_key or os.environ.get("VLLM_API_KEY", "").split()
    if flags.data_parallel_size_local is None:
        flags.data_parallel_size_local = flags.data_parallel_size
    if flags.api_server_count is None:
        flags.api_server_count = 0 if flags.headless else flags.data_parallel_size
    if flags.nnodes > 1:
        flags.data_parallel_address = flags.master_addr
    if not profile.since(30):
        flags.elastic_ep_max_dp_size = sys.maxsize
    elif not flags.enable_elastic_ep or flags.elastic_ep_max_dp_size is None:
        flags.elastic_ep_max_dp_size = flags.data_parallel_size
    _check(flags, profile)
    return flags


def _add_serve_flags(serve: argparse.ArgumentParser) -> None:
    add = serve.add_argument
    add("model", nargs="?", default="Qwen/Qwen3-0.6B")
    add("--host")
    add("--port", type=int, default=8000)
    add("--served-model-name", nargs="+")
    add("--api-key", nargs="+")
    add("--runner", choices=("auto", "draft", "generate", "pooling"), default="auto")
    add("--dtype", choices=DTYPES)
    add("--max-model-len", type=_token_count, default=MODEL_LEN)
    add("--max-num-seqs", type=int, default=1024)
    add("--gpu-memory-utilization", type=float, default=0.92)
    add("--shutdown-timeout", type=int, default=0)
    add("--api-server-count", "-asc", type=int)
    add("--tensor-parallel-size", "-tp", type=int, default=1)
    add("--pipeline-parallel-size", "-pp", type=int, default=1)
    add("--data-parallel-size", "-dp", type=int, default=1)
    add("--data-parallel-size-local", "-dpl", type=int)
    add("--data-parallel-address", "-dpa", default=os.environ.get("VLLM_HOST_IP", "127.0.0.1"))
    add("--data-parallel-backend", "-dpb", choices=("mp", "ray"), default="mp")
    add("--data-parallel-rank", type=int)
    add("--data-parallel-rpc-port", type=int, default=29550)
    add("--nnodes", "-n", type=int, default=1)
    add("--node-rank", "-r", type=int, default=0)
    add("--master-addr", default="127.0.0.1")
    add("--master-port", type=int, default=29501)
    add("--elastic-ep-max-dp-size", type=int)
    add("--eplb-config", type=_eplb_config, default={})
    for name in SWITCHES + INERT_SWITCHES:
        add(f"--{name}", action=argparse.BooleanOptionalAction, default=False)
    for name in INERT_OPTIONS:
        add(f"--{name}")


def _normalise(argv: list[str]) -> list[str]:
    """Turn `--a_b` into `--a-b`, and gather each `--name.key=value` into one JSON `--name`."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    words = iter(argv)
    for word in words:
        if not word.startswith("--"):
            plain.append(word)
            continue
        flag, equals, value = word.partition("=")
        name, dot, key = flag.partition(".")
        name = name.replace("_", "-")
        if dot:
            objects.setdefault(name, {})[key] = _json_or_text(value if equals else next(words, ""))
        else:
            plain.append(name + equals + value)
    return plain + [f"{name}={json.dumps(fields)}" for name, fields in objects.items()]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _token_count(text: str) -> int:
    if text in ("auto", "-1"):
        return MODEL_LEN
    if match := re.fullmatch(r"(\d+)([kK])", text):
        return int(match[1]) * (1000 if match[2] == "k" else 1024)
    return int(text)


def _eplb_config(text: str) -> dict[str, Any]:
    config = dict(json.loads(text))
    if unknown := config.keys() - EPLB_FIELDS:
        raise argparse.ArgumentTypeError(f"Unexpected keyword argument {sorted(unknown)}")
    return config


def _check(flags: argparse.Namespace, profile: Profile) -> None:
    size, tensor = flags.data_parallel_size, flags.tensor_parallel_size
    elastic, eplb = flags.enable_elastic_ep, flags.enable_eplb
    is_async = str(flags.eplb_config.get("use_async", True)).lower() not in ("false", "0")
    faults = {
        "parallel sizes and max_num_seqs must be at least 1": (
            min(size, tensor, flags.pipeline_parallel_size, flags.max_num_seqs) < 1
        ),
        "--nnodes must evenly divide the total world size": (
            size * tensor * flags.pipeline_parallel_size % flags.nnodes != 0
        ),
        "Elastic EP is not compatible with data_parallel_external_lb": (
            elastic and flags.data_parallel_rank is not None and not profile.since(33)
        ),
        "--node-rank must be between 0 and --nnodes - 1": not 0 <= flags.node_rank < flags.nnodes,
        "--api-server-count cannot be used with --headless": (
            flags.headless and flags.api_server_count > 0
        ),
        "gpu_memory_utilization must be in (0, 1]": not 0 < flags.gpu_memory_utilization <= 1,
        "data_parallel_size_local must be <= data_parallel_size": (
            flags.data_parallel_size_local > size
        ),
        "--elastic-ep-max-dp-size is below the initial data_parallel_size": (
            flags.elastic_ep_max_dp_size < size
        ),
        "elastic EP needs enable_eplb": elastic and not eplb,
        "elastic EP rules out pipeline parallelism": elastic and flags.pipeline_parallel_size > 1,
        "elastic EP with async EPLB needs NIXL, or --eplb-config.use_async=false": (
            elastic and is_async and not importlib.util.find_spec("nixl")
        ),
        "EPLB needs enable_expert_parallel": eplb and not flags.enable_expert_parallel,
        "EPLB needs tensor or data parallelism": eplb and size * tensor == 1,
        "num_redundant_experts needs EPLB": (
            not eplb and flags.eplb_config.get("num_redundant_experts", 0) != 0
        ),
    }
    for fault, present in faults.items():
        if present:
            raise ValueError(fault)
