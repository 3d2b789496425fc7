"""One token a word. A generated word is `r<rank>t<position>`, which shows any gap in a reply."""

import re
import zlib

# Ids below this are generated words, and those above are any others.
_GENERATED, _POSITIONS, _OTHERS = 500_000_000, 250_000, 400_000_000
_WORD = re.compile(r"r(\d{1,3})t(\d{1,5})|w(\d{1,9})")


def generated(rank: int, position: int) -> str:
    return f"r{rank}t{position}"


def position_after(prompt: list[str]) -> int:
    found = _WORD.fullmatch(prompt[-1]) if prompt else None
    return int(found[2] or 0) if found else 0


def id_of(word: str) -> int:
    if not (found := _WORD.fullmatch(word)):
        return _GENERATED + zlib.crc32(word.encode(errors="replace")) % _OTHERS
    return int(found[3]) if found[3] else int(found[1]) * _POSITIONS + int(found[2])


def word_of(token: int) -> str:
    """Only generated words come back as they were."""
    return generated(*divmod(token, _POSITIONS)) if token < _GENERATED else f"w{token}"
