"""What a sidecar tells balancers, and how they mark the requests that it may refuse."""

from typing import Literal

from pydantic import Field

from llmscaler.api.base import Model

# Its value is the UID of the pod that the request is meant for, and perhaps one of the flags.
MARK_HEADER = "X-Llmscaler-Balancer"
# The request cannot be sent again, so only another pod may refuse it.
FINAL = "final"
# The request only asks whether its API key is right.
KEY_CHECK = "key"
# The request only asks for the text of some tokens, and is no load.
DECODE, DECODE_PATH = "decode", "/detokenize"
# On a 503: nothing was started, and the request can go elsewhere.
REFUSED_HEADER = "X-Llmscaler-Refused"

HEARTBEAT_SECONDS = 1.0


class Departure(Model):
    """Why an engine's requests should go elsewhere."""

    # With "drain", once they have had `drain.moveAfterSeconds`. Otherwise at once.
    cause: Literal["drain", "deadline", "stall", "resize"]
    # For a resize: only balancers have requests in it, and it can continue them afterwards.
    may_set_aside: bool = False


class LoadReport(Model):
    uid: str = ""
    # It works, and is not draining.
    accepting: bool = False
    ranks: int = Field(1, ge=1)
    requests: int = 0
    # The sizes of the requests that have had no output yet, and of all of them.
    prefill_bytes: int = 0
    context_bytes: int = 0
    # It has room while both are above 0. None is no limit.
    free_places: int | None = None
    free_bytes: int | None = None
    # While this is not above 0, another prefill would make its running replies late.
    spare_bytes: int | None = None
    # It has just shown a queue of its own, which another request would join.
    queueing: bool = False
    # So that a report follows each refusal.
    refusals: int = 0
    departure: Departure | None = None
    # From a balancer: how long the first request in its queue has waited.
    waited_seconds: float | None = None
    # From a balancer: the resizing engines in which all its requests could be set aside.
    can_set_aside: list[str] | None = None
