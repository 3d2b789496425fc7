"""Timings and faults, set by `SIM_<FIELD>` environment variables."""

import os
from typing import Any, NamedTuple


class Settings(NamedTuple):
    load_seconds: float = 1.0  # For one rank.
    prefill_seconds: float = 0.05  # The time to the first token.
    prefill_seconds_per_token: float = 0.0  # Added for each word of the prompt.
    step_seconds: float = 0.05  # From one token to the next.
    # Either of these turns on real costs, in place of the two prefill times.
    step_seconds_per_token: float = 0.0  # Added to a step for each word that it prefills.
    step_seconds_per_request: float = 0.0  # Added for each request that it decodes.
    kv_tokens: float = 100_000  # With real costs, this bounds the batch and the prefix cache.
    commit_seconds: float = 1.0  # For a resize's commit.
    join_timeout_seconds: float = 300.0  # The wait for new ranks.
    release_seconds: float = 1.0  # The time to free GPU memory.
    hang_on_exit: bool = False  # SIGTERM is ignored.
    fail_completions: bool = False  # Inference answers 500, and /health 200.
    fail_commit: bool = False  # A resize answers 500, and the 503s never end.
    transfer_breaks: bool = False  # A new rank's death kills the others at once.
    crash_on_start: bool = False  # `vllm` exits with 1 while loading.

    @property
    def has_costs(self) -> bool:
        return bool(self.step_seconds_per_token or self.step_seconds_per_request)


def from_environment() -> Settings:
    values: dict[str, Any] = {}
    for name, default in Settings()._asdict().items():
        if text := os.environ.get(f"SIM_{name.upper()}"):
            is_switch = isinstance(default, bool)
            values[name] = text.lower() not in ("0", "false") if is_switch else float(text)
    return Settings(**values)
