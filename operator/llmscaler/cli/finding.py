"""What one of `llmscaler doctor`'s checks has found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    # Unknown: it could not be checked, which is never taken for ok.
    result: Literal["ok", "warn", "fail", "unknown"]
    check: str
    message: str
