"""The text around a cut. An engine holds some back, and the next one knows nothing of that."""

import re
from dataclasses import dataclass

from llmscaler.api.base import Json
from llmscaler.protocol.moving import events
from llmscaler.protocol.moving.request import Original
from llmscaler.protocol.moving.transcript import TAIL_EVENTS, Choice

# What a tokenizer writes for the first bytes of a character.
PARTIAL = "\ufffd"
# How the tags of reasoning and tool parsers begin, and special tokens.
_TAG = re.compile("[<[\u25c1]")


class MismatchError(Exception):
    """The reply would not be right. Its words never quote it."""


@dataclass(frozen=True)
class Seam:
    original: Original
    choice: Choice

    @property
    def held_characters(self) -> int:
        """By the engine, in case they begin a stop string."""
        return max(map(len, self.original.stop), default=1) - 1

    @property
    def is_parsed(self) -> bool:
        return self.original.has_tools or self.choice.reasoning_from is not None

    @property
    def is_ever_sure(self) -> bool:
        """Whether a clean cut can be known without an engine to ask."""
        return not (self.is_parsed and self.held_characters)

    @property
    def is_sure(self) -> bool:
        """A token that ends in a letter or a digit leaves nothing in a parser."""
        last = self.choice.last_text()[-1:]
        return not self.choice.ids or (last.isalnum() if self.is_parsed else bool(last))

    def unsent(self, text: str) -> str:
        """The end of `text`, which the last ids decode to, that the client has not had."""
        if not self.choice.ids:
            return ""
        held = 0 if self.choice.is_flushed else self.held_characters
        sent = self.choice.last_text(TAIL_EVENTS if held else 1)
        released = text.rstrip(PARTIAL)[: -held or None]
        start = released.rfind(sent)
        # Some parsers hold back white space, which they drop if a tag follows.
        if not sent or start < 0 or released[start + len(sent) :].strip():
            raise MismatchError("its last tokens are not the text that was sent")
        return self.checked(text[start + len(sent) :])

    def checked(self, unsent: str) -> str:
        if self.is_parsed and _TAG.search(unsent):
            raise MismatchError("it may have been cut inside a tag")
        return unsent

    def is_open(self, unsent: str) -> bool:
        """Whether the next token may complete a character, or a stop string."""
        ends = (unsent[start:] for start in range(len(unsent)))
        stop = self.original.stop
        return unsent.endswith(PARTIAL) or any(s.startswith(end) for end in ends for s in stop)

    def stop_in(self, unsent: str, searched: int) -> tuple[int, str] | None:
        """Where the stop string begins that ends first after `searched`."""
        found = ((unsent.find(s, max(searched - len(s) + 1, 0)), s) for s in self.original.stop)
        return min((f for f in found if f[0] >= 0), key=lambda f: f[0] + len(f[1]), default=None)

    def check_opening(self, part: Json, text: str) -> None:
        """`part` has a continuation's first text, and `text` is what its ids so far decode to."""
        texts, before = events.texts_of(part), self.choice.text_field
        name, shown = texts[0] if texts else (before, "")
        if isinstance(stop := part.get("stop_reason"), str):
            text = text.partition(stop)[0]
        words = _TAG.split(text, maxsplit=1)[0].rstrip(PARTIAL)
        if sum(len(each) for _, each in texts) > len(text):
            raise MismatchError("the engine sent more text than its tokens hold")
        if not before:
            return
        goes_on = shown.startswith(words.rstrip()) or (shown and words.startswith(shown))
        is_back_in_thought = name in events.REASONING and before not in events.REASONING
        hides_an_end = before == "content" and text.startswith("</") and not shown.startswith("<")
        if (
            is_back_in_thought
            or hides_an_end
            or (words.strip() and not (goes_on and name == before))
        ):
            raise MismatchError("the engine's parser did not take it up where it was")
