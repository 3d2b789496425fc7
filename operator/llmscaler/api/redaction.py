"""Keeps secrets out of words that we pass on from an engine or from the API server."""

import re

MASK = "[hidden]"

_SECRET = re.compile(
    r"\b(?:hf_|sk-)[\w-]{8,}"
    r"|(?<=://)[^\s/@]+(?=@)"
    r"|(?P<label>\bBearer\s+|(?:(?:api|access).?key|token|password|secret(?:_\w+)?)\b[\"']?\s*[=:][\s\[\"']*"
    r"|--(?:[\w-]*api.key|hf.token)[\"',\s]+)[^\s\"',\])}]+",
    re.IGNORECASE,
)


def redacted(text: str, *known: str | None) -> str:
    """Hides the `known` secrets, and whatever looks like one."""
    for secret in filter(None, known):
        text = text.replace(secret, MASK)
    return _SECRET.sub(lambda match: (match["label"] or "") + MASK, text)
