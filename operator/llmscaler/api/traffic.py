"""What sidecars measure for a latency target, what is learned from it, and what they are told."""

from typing import Annotated

from pydantic import Field

from llmscaler.api.base import Model

# The upper bounds of the waits for a first token that are counted apart, in seconds.
WAIT_BOUNDS = (0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 40, 80, 160, 320, 640)

Amount = Annotated[float, Field(ge=0, le=1e30)]


class Arrivals(Model):
    """Running totals at the pod that a request reached first."""

    requests: Amount = 0
    size: Amount = 0
    late: Amount = 0
    # Of those that have ended: one for each of WAIT_BOUNDS, and one for the rest.
    waits: Annotated[list[Amount], Field(max_length=len(WAIT_BOUNDS) + 1)] = Field(
        default_factory=list
    )


class Effort(Model):
    """Running totals of an engine, for each of its ranks."""

    samples: Amount = 0
    requests: Amount = 0
    tokens: Amount = 0
    # The products of a sample's steps, prompt bytes and tokens with each of these and with its
    # busy seconds, row by row: all that least squares needs.
    products: Annotated[list[Amount], Field(max_length=12)] = Field(default_factory=list)
    # Sums over readings of the KV cache in use, and of the requests that ran then.
    kv_cache: Amount = 0
    kv_requests: Amount = 0
    # Not totals: the most that have run at once, and the most while others had to wait.
    most_running: Amount = 0
    full_at: Amount = 0


class Costs(Model):
    step_seconds: float
    """What a step takes, however few requests are in it."""
    byte_seconds: float
    """What each byte of a prompt adds."""
    token_seconds: float
    """What each generated token adds."""
    reply_tokens: float
    """The mean length of a reply."""
    batch: float
    """How many requests a rank is taken to run at once, at most."""
    is_batch_known: bool = False
    """Whether an engine has been seen full. Until then, `batch` is twice the most that have run."""


class Target(Model):
    first_token_seconds: float
    per_token_seconds: float | None = None
    costs: Costs | None = None
