"""What differs between vLLM releases."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    version: str
    paths_past_the_gate: frozenset[str]
    reports_scaling_phase: bool
    gate_reopens_after_failed_commit: bool
    # Whether the ranks that stay finish their running requests before a commit, gate shut.
    survivors_finish_first: bool


VLLM_0_33 = Profile(
    version="0.33.0",
    paths_past_the_gate=frozenset({"/health", "/is_scaling_elastic_ep"}),
    reports_scaling_phase=True,
    gate_reopens_after_failed_commit=False,
    survivors_finish_first=True,
)
