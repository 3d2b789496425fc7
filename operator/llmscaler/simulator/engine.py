"""One replica: continuous batching with chunked prefill, a bounded KV cache, and no prefix cache.

It keeps a clock of steps, so a request costs a few events however many tokens it has.
"""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field

from llmscaler.protocol.admission import Ticket

PREFILL_CHUNK_TOKENS = 2048
BYTES_PER_TOKEN = 4
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Profile:
    """By default a 70B model on four H100s: inference-sim's fit, and attention by arithmetic."""

    step_seconds: float = 0.0126
    # Added to a step for each request that it decodes, and for each token of their contexts.
    request_seconds: float = 67e-6
    context_seconds: float = 3e-8
    # For each token of a prompt, and for each pair of them.
    prefill_seconds: float = 76e-6
    attention_seconds: float = 6.6e-10
    kv_tokens: int = 450_000
    max_requests: int = 1024

    def prefill_work(self, tokens: int) -> float:
        return tokens * (self.prefill_seconds + tokens * self.attention_seconds)

    def idle_prefill(self, tokens: int) -> float:
        steps = max(math.ceil(tokens / PREFILL_CHUNK_TOKENS), 1)
        return steps * self.step_seconds + self.prefill_work(tokens)


@dataclass(slots=True, eq=False)
class Request:
    arrived: float
    prompt: int
    output: int
    first_token: float = math.inf
    ended: float = math.inf
    ticket: Ticket | None = None
    # The pod that it reached first.
    front: int = 0

    @property
    def size(self) -> int:
        return self.prompt * BYTES_PER_TOKEN


@dataclass(eq=False)
class Engine:
    profile: Profile
    waiting: deque[Request] = field(default_factory=deque)
    reserved_tokens: int = 0
    generated: float = 0.0
    # When something next happens, if nothing arrives.
    due: float = math.inf
    _now: float = 0.0
    _step: float = 0.0
    _step_seconds: float = 1.0
    _prefilling: Request | None = None
    _prefilled_at: float = math.inf
    _prefill_seconds_per_step: float = 0.0
    # By the step that gives each its last token.
    _decoding: list[tuple[float, int, Request]] = field(default_factory=list)
    _context_at_step_0: float = 0.0
    _serial: int = 0

    @property
    def running(self) -> int:
        return len(self._decoding) + (self._prefilling is not None)

    @property
    def context_tokens(self) -> float:
        return self._context_at_step_0 + self._step * len(self._decoding)

    def advance(self, now: float) -> None:
        """No further than `due`."""
        if self.due < math.inf:
            steps = (now - self._now) / self._step_seconds
            self._step += steps
            self.generated += steps * len(self._decoding)
        self._now = now

    def add(self, request: Request, now: float) -> None:
        self.waiting.append(request)
        if self._prefilling is None:
            self.advance(now)
            self._plan()

    def happen(self) -> tuple[Request | None, list[Request]]:
        """At `due`: the request that has its first token, and those that have their last."""
        self.advance(now := self.due)
        started, ended, decoding = None, [], self._decoding
        if self._prefilling and self._step + _ROUNDING >= self._prefilled_at:
            started, self._prefilling, self._prefilled_at = self._prefilling, None, math.inf
            started.first_token, self._prefill_seconds_per_step = now, 0.0
            self._serial, self.generated = self._serial + 1, self.generated + 1
            self._context_at_step_0 += started.prompt - self._step
            heapq.heappush(decoding, (self._step + started.output - 1, self._serial, started))
        while decoding and decoding[0][0] <= self._step + _ROUNDING:
            last_step, _, request = heapq.heappop(decoding)
            request.ended = now
            self._context_at_step_0 -= request.prompt - (last_step - request.output + 1)
            self.reserved_tokens -= request.prompt + request.output
            ended.append(request)
        self._plan()
        return started, ended

    def _plan(self) -> None:
        profile, decoding = self.profile, self._decoding
        if self._prefilling is None and self.waiting and self._fits(self.waiting[0]):
            request = self._prefilling = self.waiting.popleft()
            self.reserved_tokens += request.prompt + request.output
            steps = max(request.prompt, 1) / PREFILL_CHUNK_TOKENS
            # What follows at once shares its last step.
            if not (self.waiting and self._fits(self.waiting[0], beside=1)):
                steps = float(math.ceil(steps))
            self._prefilled_at = self._step + steps
            self._prefill_seconds_per_step = profile.prefill_work(request.prompt) / steps
        self._step_seconds = (
            profile.step_seconds
            + profile.request_seconds * len(decoding)
            + profile.context_seconds * self.context_tokens
            + self._prefill_seconds_per_step
        )
        next_step = min(self._prefilled_at, decoding[0][0]) if decoding else self._prefilled_at
        self.due = self._now + max(next_step - self._step, 0) * self._step_seconds

    def _fits(self, request: Request, beside: int = 0) -> bool:
        """It reserves all that it will need, so none is preempted. Alone, any request fits."""
        profile, running = self.profile, len(self._decoding) + beside
        has_room = self.reserved_tokens + request.prompt + request.output <= profile.kv_tokens
        return not running or (has_room and running < profile.max_requests)
