"""What a client has had of a streamed reply, and the rewriting that makes several streams one."""

import re
from array import array
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace

from pydantic_core import from_json, to_json

from llmscaler.api.base import Json
from llmscaler.protocol.moving import events
from llmscaler.protocol.moving.request import Original

# Events with no text wait for the next that has some: they may end inside a character or a tag.
MOST_HELD = 64
TAIL_EVENTS = 4
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, OverflowError)

# What follows the opening quote in an event of one token, which nearly all are.
_ONE_TOKEN = re.compile(
    rb'((?:[^"\\\n]++|\\.)++)"\}?,"logprobs":null,"finish_reason":null,'
    rb'(?:"stop_reason":null,)?(?:"prompt_token_ids":null,)?"token_ids":\[(\d{1,9})\]\}\]\}\n\n'
)


@dataclass(slots=True, eq=False)
class Choice:
    # Those that the client has had the events of.
    ids: "array[int]" = field(default_factory=lambda: array("I"))
    forgotten: int = 0
    held: list[Json] = field(default_factory=list)
    # The field of the last text, and the last pieces of it with nothing between them, as JSON.
    text_field: str = ""
    tail: deque[bytes] = field(default_factory=lambda: deque(maxlen=TAIL_EVENTS))
    # Its last text is what an engine had held back, so nothing more is.
    is_flushed: bool = False
    has_opened: bool = False
    has_ended: bool = False
    calls_a_tool: bool = False
    text_offset: int = 0
    reasoning_from: int | None = None
    reasoning_to: int | None = None

    @property
    def tokens(self) -> int:
        return self.forgotten + len(self.ids)

    @property
    def reasoning_tokens(self) -> int:
        if self.reasoning_from is None:
            return 0
        return (self.reasoning_to or self.tokens) - self.reasoning_from

    def last_text(self, pieces: int = TAIL_EVENTS) -> str:
        return str(from_json(b'"%b"' % b"".join(list(self.tail)[-pieces:])))

    def note_texts(self, texts: list[tuple[str, str]], before: int) -> None:
        """`before` is the count of tokens without those of `held`, which may be a tag."""
        if self.held or not texts:
            self.tail.clear()
        for name, text in texts:
            if name != self.text_field:
                self.tail.clear()
                if name in events.REASONING and self.reasoning_from is None:
                    self.reasoning_from = self.tokens
                elif self.text_field in events.REASONING:
                    self.reasoning_to = before
            self.text_field = name
            self.tail.append(to_json(text)[1:-1])


class Transcript:
    def __init__(self, original: Original) -> None:
        self.original = original
        self.choices = [Choice() for _ in range(original.choices)]
        self.prompt = array("I")
        self.is_kept = True
        # What every event begins with: the reply's id, above all.
        self.envelope: Json = {}
        # A continuation's last event, if that was its usage.
        self.usage_event: Json | None = None
        self.has_sent_usage = False
        self._prompt_tokens = 0

    @property
    def open_choices(self) -> dict[int, Choice]:
        return {index: each for index, each in enumerate(self.choices) if not each.has_ended}

    @property
    def can_continue(self) -> bool:
        return self.is_kept and not any(each.calls_a_tool for each in self.open_choices.values())

    @property
    def memory_bytes(self) -> int:
        ids = len(self.prompt) + sum(len(each.ids) for each in self.choices)
        return len(self.original.packed) + ids * self.prompt.itemsize

    def begin(self, data: Json) -> None:
        self.envelope = {name: data[name] for name in ("id", "object", "created", "model")}
        prompt = events.prompt_of(data) or []
        self._prompt_tokens = len(prompt)
        self.is_kept &= bool(prompt)
        self.prompt.extend(prompt)

    def forget(self) -> None:
        """It can then be finished, but not continued."""
        self.is_kept, self.original = False, replace(self.original, packed=b"")
        del self.prompt[:]
        for choice in self.choices:
            choice.forgotten = choice.tokens
            del choice.ids[:]

    def ending(self) -> bytes:
        """What follows the last choice."""
        if self.has_sent_usage or not (self.usage_event or self.original.wants_usage):
            return events.DONE
        data = self.usage_event or {"choices": [], "usage": {}}
        usage = self.usage(data["usage"], self.choices)
        return events.write(data | self.envelope | {"usage": usage}) + events.DONE

    def usage(self, theirs: Json, choices: list[Choice]) -> Json:
        prompt, output = self._prompt_tokens, sum(each.tokens for each in choices)
        usage: Json = theirs | {
            "prompt_tokens": prompt,
            "total_tokens": prompt + output,
            "completion_tokens": output,
        }
        if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], prompt)
        reasoning = sum(each.reasoning_tokens for each in choices)
        if details := usage.get("completion_tokens_details"):
            details["reasoning_tokens"] = reasoning
        elif reasoning and not theirs:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage


class Stream:
    """One response of an engine: the first, or the continuation of the choice `index`."""

    def __init__(
        self,
        transcript: Transcript,
        index: int | None = None,
        splitter: events.Splitter | None = None,
    ) -> None:
        self.is_whole = False
        # It has told of a fault, which the client has not heard of.
        self.is_broken = False
        self._transcript, self._index = transcript, index
        self._splitter = splitter or events.Splitter()
        # It has passed an error on.
        self.has_failed = False
        # How the last event began, as it came and as it went, if the next may be one like it.
        self._head = self._new_head = b""
        self._choice = transcript.choices[index or 0]

    def feed(self, piece: bytes) -> bytes:
        """What the client gets for it: whole events only."""
        if not self._splitter.rest and (token := self._one_token(piece)):
            return token
        try:
            whole = self._splitter.feed(piece)
        except ValueError:
            self.is_broken = True
            return b""
        return b"".join([self._one_token(each) or self.take(each) for each in whole])

    def take(self, event: bytes) -> bytes:
        transcript, self._head = self._transcript, b""
        if self.is_broken or self.is_whole:
            return b""
        if event == events.DONE:
            self.is_whole = self.has_failed or not transcript.is_kept or self._has_ended()
            self.is_broken = not self.is_whole
            return b""
        try:
            data = events.parse(event)
            return event if data is None else self._rewrite(event, data)
        except UNREADABLE:
            transcript.forget()
            self.is_broken = self._index is not None
            return b"" if self.is_broken else self._without_ids(event)

    def _has_ended(self) -> bool:
        is_one = self._index is not None
        return self._choice.has_ended if is_one else not self._transcript.open_choices

    def _one_token(self, event: bytes) -> bytes | None:
        """With no parsing, which would cost as much as all the rest of a token's way."""
        head = self._head
        if not (head and event.startswith(head)):
            return None
        if not (found := _ONE_TOKEN.fullmatch(event, len(head))):
            return None
        choice = self._choice
        choice.tail.append(found[1])
        choice.ids.append(int(found[2]))
        if self._transcript.original.wants_ids:
            return self._new_head + event[len(head) :]
        return self._new_head + event[len(head) : found.start(2) - 1] + b"null}]}\n\n"

    def _without_ids(self, event: bytes) -> bytes:
        return event if self._transcript.original.wants_ids else events.without_ids(event)

    def _rewrite(self, event: bytes, data: Json) -> bytes:
        transcript = self._transcript
        if events.tells_of_a_fault(data) and transcript.can_continue:
            self.is_broken = True
            return b""
        if "error" in data:
            self.has_failed = transcript.has_sent_usage = True
            transcript.forget()
            return event
        if not transcript.envelope:
            transcript.begin(data)
        if not data["choices"]:
            if self._index is not None:
                transcript.usage_event = data
                return b""
            transcript.has_sent_usage = True
            return event
        [part] = data["choices"]
        choice = self._choice = transcript.choices[
            part["index"] if self._index is None else self._index
        ]
        return self._add(event, data, part, choice)

    def _add(self, event: bytes, data: Json, part: Json, choice: Choice) -> bytes:
        texts, ids = events.texts_of(part), _ids_of(data)
        is_tool_call, is_last = events.calls_a_tool(part), bool(part.get("finish_reason"))
        if not (texts or ids or is_tool_call or is_last):
            is_repeat = choice.has_opened and self._index is not None
            return b"" if is_repeat else self._emit(data, choice)
        if not (texts or is_tool_call or is_last) and len(choice.held) < MOST_HELD:
            choice.held.append(data)
            return b""
        if texts and part.get("token_ids") is None and self._transcript.is_kept:
            self._transcript.forget()
        before = choice.tokens
        earlier = b"".join([self._emit(each, choice) for each in choice.held])
        choice.note_texts(texts, before)
        choice.is_flushed = not ids
        choice.held.clear()
        choice.calls_a_tool |= is_tool_call
        choice.has_ended |= is_last
        written = self._emit(data, choice)
        if len(texts) == 1 and ids and not (is_last or is_tool_call):
            self._learn_head(b'"%b":"' % texts[0][0].encode(), event, written)
        return earlier + written

    def _learn_head(self, opening: bytes, event: bytes, written: bytes) -> None:
        with suppress(ValueError):
            self._new_head = written[: written.index(opening) + len(opening)]
            self._head = event[: event.index(opening) + len(opening)]

    def _emit(self, data: Json, choice: Choice) -> bytes:
        transcript, part = self._transcript, data["choices"][0]
        wants_ids = transcript.original.wants_ids
        choice.ids.extend(_ids_of(data))
        if self._index is not None:
            data |= transcript.envelope
            part["index"] = self._index
            if data.get("usage"):
                data["usage"] = transcript.usage(data["usage"], [choice])
        for holder in (data, part):
            if holder.get("prompt_token_ids") and not (wants_ids and self._index is None):
                is_due = wants_ids and not choice.has_opened
                holder["prompt_token_ids"] = transcript.prompt.tolist() if is_due else None
        if not wants_ids and "token_ids" in part:
            part["token_ids"] = None
        choice.has_opened = True
        logprobs = part.get("logprobs")
        if logprobs and "text_offset" in logprobs:
            for position, token in enumerate(logprobs["tokens"]):
                logprobs["text_offset"][position] = choice.text_offset
                choice.text_offset += len(token)
        # Only our asking for ids has made the engine send it.
        is_ours = part.get("delta") == {} and not (wants_ids or logprobs or part["finish_reason"])
        return b"" if is_ours else events.write(data)


def _ids_of(data: Json) -> list[int]:
    return data["choices"][0].get("token_ids") or []
