"""The server-sent events of an OpenAI stream."""

import re

from pydantic_core import from_json, to_json

from llmscaler.api.base import Json

END = b"\n\n"
DONE = b"data: [DONE]" + END
REASONING = ("reasoning", "reasoning_content")
# The first event lists every token of the prompt.
MAX_EVENT_BYTES = 16 * 2**20

_ID_LIST = re.compile(rb'("(?:prompt_)?token_ids": ?)\[[\d, ]*\]')


class Splitter:
    def __init__(self) -> None:
        self.rest = bytearray()

    def feed(self, piece: bytes) -> list[bytes]:
        """The events that are now whole."""
        searched = max(len(self.rest) - 1, 0)
        self.rest += piece
        if self.rest.find(END, searched) < 0:
            if len(self.rest) > MAX_EVENT_BYTES:
                raise ValueError("an event is too long")
            return []
        *events, rest = bytes(self.rest).split(END)
        self.rest = bytearray(rest)
        return [event + END for event in events]


def parse(event: bytes) -> Json | None:
    """None for a comment, or the end mark."""
    if not event.startswith(b"data:") or event == DONE:
        return None
    if not isinstance(data := from_json(event[5:]), dict):
        raise ValueError("an event holds no object")
    return data


def write(data: Json) -> bytes:
    return b"data: " + to_json(data, inf_nan_mode="null") + END


def may_have_ids(opening: bytes) -> bool:
    """Not if the engine has ignored our asking for them. A comment tells nothing yet."""
    return opening.startswith(b":") or _ID_LIST.search(opening) is not None


def without_ids(event: bytes) -> bytes:
    return _ID_LIST.sub(rb"\1null", event)


def texts_of(choice: Json) -> list[tuple[str, str]]:
    """The fields that hold text, in the order in which it was generated."""
    holder = choice.get("delta", choice)
    reasoning = next((name for name in REASONING if holder.get(name)), "")
    return [(name, holder[name]) for name in (reasoning, "content", "text") if holder.get(name)]


def with_text(choice: Json, field: str, text: str) -> Json:
    return choice | ({"text": text} if field == "text" else {"delta": {field: text}})


def calls_a_tool(choice: Json) -> bool:
    """Or holds anything else that a fresh parser would know nothing of."""
    delta = choice.get("delta", {})
    return any(delta[name] for name in delta.keys() - {"role", "content", *REASONING})


def tells_of_a_fault(data: Json) -> bool:
    """Of the engine's, as opposed to the request's."""
    if "error" in data:
        return data["error"].get("code") not in range(400, 500)
    return any(choice.get("finish_reason") == "abort" for choice in data["choices"])


def prompt_of(data: Json) -> list[int] | None:
    holders = (data, *data["choices"])
    return next(filter(None, (each.get("prompt_token_ids") for each in holders)), None)
