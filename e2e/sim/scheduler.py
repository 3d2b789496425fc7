"""What a rank does in each step: at a constant speed, or at the costs of a real engine."""

from collections import OrderedDict
from itertools import islice, takewhile
from typing import Any

from e2e.sim.settings import Settings

BLOCK_TOKENS = 16
PREFILL_CHUNK_TOKENS = 2048


class Scheduler:
    """Continuous batching: each step gives one token to every running request."""

    def __init__(self, max_num_seqs: int, settings: Settings) -> None:
        self._max_num_seqs = max_num_seqs
        self._settings = settings
        self._prompt_tokens: dict[str, int] = {}
        self._waiting: dict[str, int] = {}  # tokens still to make, by request
        self._running: dict[str, int] = {}
        self._first_token_at: dict[str, float] = {}
        self._pause: str | None = None
        self.is_frozen = False
        # Until the next step.
        self.step_seconds = settings.step_seconds

    def handle(self, message: dict[str, Any]) -> None:
        match message:
            case {"add": request, "max_tokens": max_tokens, "prompt_tokens": prompt_tokens}:
                self._prompt_tokens[request] = prompt_tokens
                self._waiting[request] = max_tokens
            case {"cancel": request}:
                self._forget(request)
            case {"pause": mode}:
                self._pause = mode
            case {"freeze": True}:
                self.is_frozen = True

    def step(self, now: float) -> dict[str, Any]:
        if self._pause is None:
            self._admit(now)
        decoding = [request for request, due in self._first_token_at.items() if due <= now]
        tokens = [] if self._pause == "keep" else decoding
        for request in tokens:
            self._running[request] -= 1
            if not self._running[request]:
                self._forget(request)
        report = {
            "tokens": tokens,
            "paused": self._pause == "keep" or (self._pause == "wait" and not self._running),
        }
        # Statistics come only with a step's output, so a prefill on an idle rank shows nowhere.
        if decoding or not self._running:
            running = sum(request in self._running for request in decoding)
            report["gauges"] = {"running": running, "waiting": len(self._waiting)}
        return report

    def _admit(self, now: float) -> None:
        for request in list(islice(self._waiting, self._max_num_seqs - len(self._running))):
            self._running[request] = self._waiting.pop(request)
            reading = self._prompt_tokens[request] * self._settings.prefill_seconds_per_token
            self._first_token_at[request] = now + self._settings.prefill_seconds + reading

    def _forget(self, request: str) -> None:
        self._prompt_tokens.pop(request, None)
        self._waiting.pop(request, None)
        self._running.pop(request, None)
        self._first_token_at.pop(request, None)


class CostedScheduler(Scheduler):
    """A step lasts as long as its work: chunked prefill, a KV limit and a prefix cache.

    A request reserves all the KV cache that it may need, so none is ever preempted.
    """

    def __init__(self, max_num_seqs: int, settings: Settings) -> None:
        super().__init__(max_num_seqs, settings)
        self._blocks: dict[str, list[int]] = {}
        self._cache: OrderedDict[int, None] = OrderedDict()
        self._reserved: dict[str, int] = {}
        self._unread_tokens: dict[str, int] = {}
        # Those that the step under way gives a token.
        self._batch: list[str] = []
        self._queried = self._hit = 0

    def handle(self, message: dict[str, Any]) -> None:
        super().handle(message)
        if "add" in message:
            self._blocks[message["add"]] = message.get("blocks", [])

    def step(self, now: float) -> dict[str, Any]:
        tokens = [request for request in self._batch if request in self._running]
        for request in tokens:
            self._keep_in_cache(self._blocks.pop(request, []))
            self._running[request] -= 1
            if not self._running[request]:
                self._forget(request)
        if self._pause is None:
            self._admit(now)
        self._begin_batch()
        paused = self._pause == "keep" or (self._pause == "wait" and not self._running)
        report: dict[str, Any] = {"tokens": tokens, "paused": paused}
        if tokens or not self._running:
            report["gauges"] = {"running": len(self._running), "waiting": len(self._waiting)}
        if self._queried:
            report["cache"], self._queried, self._hit = [self._queried, self._hit], 0, 0
        return report

    def _admit(self, now: float) -> None:
        for request in list(islice(self._waiting, self._max_num_seqs - len(self._running))):
            prompt = self._prompt_tokens[request]
            needed = prompt + self._waiting[request]
            is_full = sum(self._reserved.values()) + needed > self._settings.kv_tokens
            is_busy = sum(self._unread_tokens.values()) >= PREFILL_CHUNK_TOKENS
            if is_busy or (is_full and self._running):
                return
            blocks = takewhile(self._cache.__contains__, self._blocks[request])
            hit = min(BLOCK_TOKENS * len(list(blocks)), max(prompt - 1, 0))
            self._queried, self._hit = self._queried + prompt, self._hit + hit
            self._running[request] = self._waiting.pop(request)
            self._reserved[request], self._unread_tokens[request] = needed, prompt - hit

    def _begin_batch(self) -> None:
        settings, budget = self._settings, PREFILL_CHUNK_TOKENS
        self._batch = []
        for request in [] if self._pause == "keep" else self._running:
            read = min(self._unread_tokens[request], budget)
            budget -= read
            self._unread_tokens[request] -= read
            if not self._unread_tokens[request]:
                self._batch.append(request)
        prefill = (PREFILL_CHUNK_TOKENS - budget) * settings.step_seconds_per_token
        decode = len(self._batch) * settings.step_seconds_per_request
        self.step_seconds = settings.step_seconds + prefill + decode if self._running else 0

    def _keep_in_cache(self, blocks: list[int]) -> None:
        # The end of a prompt is evicted before its beginning.
        for block in reversed(blocks):
            self._cache[block] = None
            self._cache.move_to_end(block)
        while len(self._cache) * BLOCK_TOKENS > self._settings.kv_tokens:
            self._cache.popitem(last=False)

    def _forget(self, request: str) -> None:
        super()._forget(request)
        for each in (self._blocks, self._reserved, self._unread_tokens):
            each.pop(request, None)
