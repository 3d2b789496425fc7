"""Which requests can be continued, and the request that continues one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from llmscaler.api.base import Json

DEFAULT_COMPLETION_TOKENS = 16
# Each choice is continued by a request of its own.
MOST_CHOICES = 16

# These mean the same whether the output so far was generated or is part of the prompt, or are
# adjusted below. Any other field that is set, also one of a later release, keeps a reply in place.
_CONTINUABLE = frozenset(
    """model messages prompt stream stream_options n max_tokens max_completion_tokens min_tokens
    temperature top_p top_k min_p seed stop stop_token_ids ignore_eos allowed_token_ids logit_bias
    frequency_penalty repetition_penalty length_penalty logprobs top_logprobs logprob_token_ids
    tools tool_choice parallel_tool_calls reasoning_effort include_reasoning response_format
    skip_special_tokens spaces_between_special_tokens add_special_tokens add_generation_prompt
    continue_final_message chat_template chat_template_kwargs documents truncate_prompt_tokens
    truncation_side return_token_ids return_tokens_as_token_ids return_prompt_text stream_interval
    priority request_id session_id cache_salt user store metadata service_tier safety_identifier
    prompt_cache_key verbosity""".split()  # noqa: SIM905
)
_LIMITS = ("max_completion_tokens", "max_tokens")


@dataclass(frozen=True, slots=True)
class Original:
    """A client's streamed request."""

    # As JSON, which takes a fraction of the memory of its objects.
    packed: bytes
    is_chat: bool
    choices: int
    stop: tuple[str, ...]
    min_tokens: int
    max_tokens: int | None
    has_tools: bool
    wants_ids: bool
    wants_usage: bool

    def again(self) -> Json:
        fields: Json = from_json(self.packed)
        return fields | {"return_token_ids": True}

    def continued(self, prompt: Sequence[int], output: Sequence[int], index: int) -> Json:
        fields = self.again()
        for name in ("n", "truncate_prompt_tokens", *_LIMITS):
            fields.pop(name, None)
        ids = [*prompt, *output]
        if self.is_chat:
            fields["kv_transfer_params"] = {"prompt_token_ids": ids}
        else:
            fields["prompt"] = ids
        fields["max_tokens"] = self.max_tokens and self.max_tokens - len(output)
        fields["min_tokens"] = max(self.min_tokens - len(output), 0)
        if isinstance(fields.get("seed"), int):
            fields["seed"] += index
        # The engine counts only what it has generated itself.
        if penalty := fields.get("frequency_penalty"):
            bias = fields["logit_bias"] = fields.get("logit_bias") or {}
            for token, count in Counter(output).items():
                bias[str(token)] = bias.get(str(token), 0) - penalty * count
        return fields

    def one_token(self, prompt: Sequence[int], output: Sequence[int], index: int) -> Json:
        fields = self.continued(prompt, output, index)
        return fields | {"max_tokens": 1, "min_tokens": min(fields["min_tokens"], 1), "stop": []}


def original_of(fields: Any, *, is_chat: bool) -> Original | None:
    """None if its reply cannot be continued. What is wrong with it is for the engine to say."""
    try:
        return _read(fields, is_chat) if _is_continuable(fields, is_chat) else None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return None


def asking_for_ids(body: bytes) -> bytes:
    """Of a repeated key the last counts, so the client's own bytes can stay as they are."""
    return body.rstrip().removesuffix(b"}") + b',"return_token_ids":true}'


def _is_continuable(fields: Json, is_chat: bool) -> bool:
    # An empty schema is still a schema.
    unknown = (fields[name] for name in fields.keys() - _CONTINUABLE)
    if fields.get("stream") is not True or any(each or each == {} for each in unknown):
        return False
    # A bias would be applied before the repetition penalty, and so be scaled by it.
    is_scaled = fields.get("repetition_penalty") not in (None, 1)
    return (
        not (is_scaled and fields.get("frequency_penalty"))
        and (fields.get("response_format") or {"type": "text"})["type"] == "text"
        and fields.get("tool_choice") in (None, "auto", "none")
        and fields.get("include_reasoning", True) is True
        and (all(map(_is_text, fields["messages"])) if is_chat else _is_one(fields["prompt"]))
    )


def _is_text(message: Json) -> bool:
    parts = message.get("content")
    return not isinstance(parts, list) or all(
        isinstance(part, str) or part.get("type") == "text" for part in parts
    )


def _is_one(prompt: str | list[Any]) -> bool:
    return isinstance(prompt, str) or len(prompt) == 1 or isinstance(prompt[0], int)


def _read(fields: Json, is_chat: bool) -> Original | None:
    limit = fields.get("max_tokens", None if is_chat else DEFAULT_COMPLETION_TOKENS)
    limit = fields.get("max_completion_tokens") or limit if is_chat else limit
    stop = fields.get("stop") or ()
    stop = (stop,) if isinstance(stop, str) else tuple(stop)
    numbers = [fields.get("frequency_penalty") or 0, *(fields.get("logit_bias") or {}).values()]
    choices = int(fields.get("n") or 1)
    if not (
        1 <= choices <= MOST_CHOICES
        and all(isinstance(each, str) and each for each in stop)
        and all(isinstance(each, int | float) for each in numbers)
    ):
        return None
    return Original(
        packed=to_json(fields),
        is_chat=is_chat,
        choices=choices,
        stop=stop,
        min_tokens=int(fields.get("min_tokens") or 0),
        max_tokens=None if limit is None else int(limit),
        has_tools=bool(fields.get("tools")),
        wants_ids=bool(fields.get("return_token_ids")),
        wants_usage=bool((fields.get("stream_options") or {}).get("include_usage")),
    )
