"""What the checks take and give."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from llmscaler.api.base import Json, Model
from llmscaler.gpu.settings import EvidenceSettings


class Installation(Model):
    """The part of an operator's settings that matters here, whichever release wrote them."""

    namespace: str
    name: str = "llmscaler"
    watch_namespace: str | None = None
    pods: Json = Field(default_factory=dict)
    prometheus: Json | None = None
    gpu_evidence: EvidenceSettings = Field(default_factory=EvidenceSettings)


@dataclass(frozen=True)
class CheckResult:
    # Unknown: it could not be checked, which is never taken for ok.
    result: Literal["ok", "warn", "fail", "unknown"]
    check: str
    message: str
