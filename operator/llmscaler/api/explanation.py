"""Why a pod that is leaving is still there."""

from typing import Literal

from pydantic import AwareDatetime

from llmscaler.api.base import Model

Phase = Literal["Starting", "Serving", "Resizing", "Draining", "Stopping", "Releasing"]


class Explanation(Model):
    pod: str
    """A pod that is leaving."""
    phase: Phase
    """How far it has got."""
    blocked_by: str
    """What it is waiting for."""
    deadline: AwareDatetime | None = None
    """When the wait ends at the latest."""
    remedy: str
    """What can be done about it."""
