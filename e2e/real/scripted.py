"""Runs in the image: `python scripted.py MODEL FLAG...` serves a model that says what it is told.

The small model never thinks or calls a tool by itself, and has no tokens for it. Here it has, and
a prompt with `<say>TEXT</say>` gets that text. It also has a LoRA adapter, named `tuned`.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<say>", "</say>")
# Special tokens from this id on are given the tags' names.
FIRST_TAG = 3
SAY, SAID, START, END = FIRST_TAG + 4, FIRST_TAG + 5, 1, 2
# After START: "ass", "istant" and a line break.
HEADER_TOKENS = 3
ADAPTER_RANK = 8


class Script(AdapterLogitsProcessor):  # type: ignore[misc]
    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: SamplingParams) -> Callable[..., torch.Tensor]:
        return _follow


def _follow(prompt: list[int], output: list[int], logits: torch.Tensor) -> torch.Tensor:
    if SAID in prompt:
        script, after = prompt[prompt.index(SAY) + 1 : prompt.index(SAID)], prompt.index(SAID) + 1
        if START in prompt[after:]:
            after = prompt.index(START, after) + 1 + HEADER_TOKENS
        said = len(prompt) - after + len(output)
        logits[script[said] if said < len(script) else END] += 1000
    return logits


def _add_tags(model: Path) -> None:
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    config = json.loads((model / "tokenizer_config.json").read_text())
    for token, tag in enumerate(TAGS, FIRST_TAG):
        entry, vocabulary = tokenizer["added_tokens"][token], tokenizer["model"]["vocab"]
        vocabulary[tag] = vocabulary.pop(entry["content"])
        for each in (entry, config["added_tokens_decoder"][str(token)]):
            each |= {"content": tag, "special": False}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    (model / "tokenizer_config.json").write_text(json.dumps(config))


def write_adapter(model: Path, folder: Path) -> None:
    config, dice = json.loads((model / "config.json").read_text()), torch.manual_seed(0)
    shapes = {
        "A": (ADAPTER_RANK, config["hidden_size"]),
        "B": (config["hidden_size"], ADAPTER_RANK),
    }
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{part}.weight": (
            torch.randn(shape, generator=dice) / 10
        )
        for layer in range(config["num_hidden_layers"])
        for part, shape in shapes.items()
    }
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"r": ADAPTER_RANK, "lora_alpha": ADAPTER_RANK, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    root = Path(tempfile.mkdtemp())
    shutil.copytree(sys.argv[1], root / "model")
    _add_tags(root / "model")
    write_adapter(root / "model", root / "tuned")
    os.environ |= {"PYTHONPATH": str(Path(__file__).parent), "VLLM_USE_V2_MODEL_RUNNER": "0"}
    # Logprobs would have torch compile a function, and the image has no compiler.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    ours = ["--logits-processors=scripted:Script", "--enable-lora", "--lora-modules"]
    os.execvp(
        "vllm", ["vllm", "serve", f"{root}/model", *sys.argv[2:], *ours, f"tuned={root}/tuned"]
    )
