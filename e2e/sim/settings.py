"""Timings and faults, set by `SIM_<FIELD>` environment variables."""

import os
from typing import Any, NamedTuple


class Settings(NamedTuple):
    load_seconds: float = 1.0
    prefill_seconds: float = 0.05
    prefill_seconds_per_token: float = 0.0
    commit_seconds: float = 1.0
    join_timeout_seconds: float = 300.0
    release_seconds: float = 1.0
    hang_on_exit: bool = False
    fail_completions: bool = False
    fail_commit: bool = False
    transfer_breaks: bool = False
    crash_on_start: bool = False


def from_environment() -> Settings:
    values: dict[str, Any] = {}
    for name, default in Settings()._asdict().items():
        if text := os.environ.get(f"SIM_{name.upper()}"):
            is_switch = isinstance(default, bool)
            values[name] = text.lower() not in ("0", "false") if is_switch else float(text)
    return Settings(**values)
