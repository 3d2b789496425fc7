"""Which conversation a request belongs to, and what a cached prefix would save it."""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

# Parsing a larger body would stall every stream.
MAX_BODY_BYTES = 2 * 2**20
# A plain prompt has no turns, so this many of its characters name its conversation.
OPENING_CHARACTERS = 1024
REMEMBERED_PREFIXES = 32_768
# Over about this many requests, the share that continues a conversation is averaged.
AVERAGED_REQUESTS = 64
# The running requests of two engines differ by this much work even if neither is behind.
NOISE_BYTES = 4096
# The prefill of a 70B model.
SECONDS_PER_BYTE, MOST_PATIENCE_SECONDS = 25e-6, 1.0


@dataclass(frozen=True, slots=True)
class Affinity:
    key: bytes
    # What its engine has of the prompt.
    cached_bytes: int
    # How much further than that its engine may be behind, as long as it starts requests at once.
    slack_bytes: float

    @property
    def patience_seconds(self) -> float:
        """How long room there is worth waiting for."""
        return min(self.cached_bytes * SECONDS_PER_BYTE, MOST_PATIENCE_SECONDS)


class Conversations:
    def __init__(self) -> None:
        self._prefixes: OrderedDict[int, None] = OrderedDict()
        self._continued_share = 1.0

    def affinity_of(self, request: Any) -> Affinity | None:
        try:
            opening, cached = self._read(request)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            # What is wrong with it is for the engine to say.
            return None
        self._continued_share += (bool(cached) - self._continued_share) / AVERAGED_REQUESTS
        # A first turn saves nothing itself. The next one does, if conversations have any.
        slack = NOISE_BYTES * (1 if cached else self._continued_share)
        key = hashlib.blake2b(opening.encode(errors="replace"), digest_size=16).digest()
        return Affinity(key, cached, slack)

    def _read(self, request: Any) -> tuple[str, int]:
        """What every turn of its conversation begins with, and how much an engine has seen."""
        model = str(request.get("model"))
        if isinstance(prompt := request.get("prompt", request.get("text")), str):
            return model + prompt[:OPENING_CHARACTERS], self._seen_length(prompt)
        turns = request.get("messages") or request["input"]
        roles = [turn.get("role") for turn in turns]
        texts = [_text(turn.get("content")) for turn in turns]
        system = _text(request.get("system") or request.get("instructions"))
        opening = "\n".join([model, system, *texts[: roles.index("user") + 1]])
        return opening, len(system) + sum(map(len, texts[:-1])) if "assistant" in roles else 0

    def _seen_length(self, prompt: str) -> int:
        seen, length = 0, OPENING_CHARACTERS
        while length <= len(prompt):
            prefix = hash(prompt[:length])
            if prefix in self._prefixes:
                seen = length
            self._prefixes[prefix] = None
            self._prefixes.move_to_end(prefix)
            if len(self._prefixes) > REMEMBERED_PREFIXES:
                self._prefixes.popitem(last=False)
            length *= 2
        return seen


def _text(content: Any) -> str:
    """Without a part's other fields, such as `cache_control`, which moves from turn to turn."""
    if isinstance(content, list):
        return "".join(str(part.get("text") or part) for part in content)
    return str(content or "")
