"""The bodies of completion and chat replies."""

import time
import uuid
from typing import Any, Protocol

from e2e.sim.engine.core import Output

Body = dict[str, Any]


class Shape(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def opening(self) -> list[Body]:
        """Chunks that come just before the first token's."""

    def chunk_choice(self, output: Output) -> Body: ...

    def whole_choice(self, output: Output) -> Body: ...

    def with_prompt(self, body: Body, ids: list[int]) -> Body: ...


class TextShape:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def opening(self) -> list[Body]:
        return []

    def chunk_choice(self, output: Output) -> Body:
        return self.whole_choice(output)

    def whole_choice(self, output: Output) -> Body:
        choice = _choice({"text": output.text}, output.finish_reason)
        return choice | dict.fromkeys(("stop_reason", "prompt_token_ids", "token_ids"))

    def with_prompt(self, body: Body, ids: list[int]) -> Body:
        return body | {"choices": [body["choices"][0] | {"prompt_token_ids": ids}]}


class ChatShape:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> list[Body]:
        choice = _choice({"delta": {"role": "assistant", "content": ""}}, None)
        return [{"choices": [choice], "prompt_token_ids": None, "prompt_text": None}]

    def chunk_choice(self, output: Output) -> Body:
        choice = _choice({"delta": {"content": output.text}}, output.finish_reason)
        if output.finish_reason:
            choice["stop_reason"] = None
        return choice | {"token_ids": None}

    def whole_choice(self, output: Output) -> Body:
        message = {"role": "assistant", "content": output.text, "refusal": None}
        choice = _choice({"message": message}, output.finish_reason)
        return choice | {"stop_reason": None, "token_ids": None}

    def with_prompt(self, body: Body, ids: list[int]) -> Body:
        return body | {"prompt_token_ids": ids}


def _choice(content: Body, finish_reason: str | None) -> Body:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def random_id(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex[:16]}"


def envelope(id_prefix: str, kind: str, model: str) -> Body:
    return {"id": random_id(id_prefix), "object": kind, "created": int(time.time()), "model": model}


def usage(prompt_tokens: int, completion_tokens: int) -> Body:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
    }


def model_card(name: str, root: str, max_model_len: int) -> Body:
    now = int(time.time())
    permission = {
        "id": random_id("modelperm"),
        "object": "model_permission",
        "created": now,
        "allow_create_engine": False,
        "allow_sampling": True,
        "allow_logprobs": True,
        "allow_search_indices": False,
        "allow_view": True,
        "allow_fine_tuning": False,
        "organization": "*",
        "group": None,
        "is_blocking": False,
    }
    return {
        "id": name,
        "object": "model",
        "created": now,
        "owned_by": "vllm",
        "root": root,
        "parent": None,
        "max_model_len": max_model_len,
        "permission": [permission],
    }
