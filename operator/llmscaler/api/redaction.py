"""Keeps secrets out of words that we pass on from an engine or from the API server."""

import re

MASK = "[hidden]"

# What stands before a secret: a setting's name, or a flag.
_LABEL = (
    r"(?:(?:(?:api|access).?keys?|token|password|secret(?:_\w+)?)\b[\"']?\s*[=:][\s\"']*"
    r"|(?<![\w.-])--(?:[\w.-]*[_.-])?(?:keys?|token|password|secret)[\"',=\s]+)"
)
_SECRET = re.compile(
    r"\b(?:hf_|sk-)[\w-]{8,}"
    r"|(?<=://)[^\s/@]+(?=@)"
    # vLLM takes a list of keys.
    rf"|(?P<list>{_LABEL}\[)[^\]\n]+"
    rf"|(?P<label>{_LABEL}?\bBearer\s+|{_LABEL})[^\s\"',\])}}]+",
    re.IGNORECASE,
)


def redacted(text: str, *known: str | None) -> str:
    """Hides the `known` secrets, and whatever looks like one."""
    for secret in filter(None, known):
        text = text.replace(secret, MASK)
    return _SECRET.sub(lambda match: (match["list"] or match["label"] or "") + MASK, text)
