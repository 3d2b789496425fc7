"""The conditions. Exactly one of Ready, Reconciling and Stalled is true, as kstatus expects."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from llmscaler.api.status import Condition, Truth, Verdict
from llmscaler.plan.gpu.rank_release import is_unconfirmed
from llmscaler.state.world import LLMDeployment, Pod

Standing = Literal["Ready", "Reconciling", "Stalled"]
STANDINGS: tuple[Standing, ...] = ("Ready", "Reconciling", "Stalled")


@dataclass(frozen=True)
class Claim:
    type: str
    status: Truth
    reason: str
    message: str


def standing(which: Standing, reason: str, message: str) -> list[Claim]:
    return [
        Claim(each, "True" if each == which else "False", reason, message) for each in STANDINGS
    ]


def gpus_released(verdicts: Sequence[Verdict], pods: Sequence[Pod]) -> Claim:
    """Never true by a timeout."""
    kind = "GPUsReleased"
    if leaks := [each for each in verdicts if each.leaks]:
        return Claim(kind, "False", "Leaked", "; ".join(_told(each) for each in leaks[-3:]))
    staying = [pod for pod in pods if not pod.progress.verdict]
    in_pods = [pod.progress.vacancy for pod in staying if pod.progress.vacancy]
    if zombies := [each for each in in_pods if each.outcome == "Leaked"]:
        return Claim(kind, "False", "Leaked", "; ".join(_told(each) for each in zombies[-3:]))
    for pod in staying:
        if (pod.deleted and pod.finalizer and pod.node) or is_unconfirmed(pod):
            return Claim(kind, "Unknown", "Releasing", f"waiting for the GPUs of {pod.name}")
    if not (verdicts or in_pods):
        return Claim(kind, "True", "NothingToRelease", "no pod with a GPU has left yet")
    last = max([*in_pods, *verdicts[-1:]], key=lambda each: each.time)
    if last.outcome == "Leaked":
        return Claim(
            kind, "True", "LeakFreed", f"what {last.pod} leaked on {last.node} is free now"
        )
    return Claim(
        kind, "True" if last.outcome == "Released" else "Unknown", last.outcome, _told(last)
    )


def stamped(claims: Sequence[Claim], deployment: LLMDeployment, now: datetime) -> list[Condition]:
    since = {
        (old.type, old.status): old.last_transition_time for old in deployment.status.conditions
    }
    return [
        Condition(
            type=claim.type,
            status=claim.status,
            reason=claim.reason,
            message=claim.message,
            last_transition_time=since.get((claim.type, claim.status), now.replace(microsecond=0)),
            observed_generation=deployment.generation,
        )
        for claim in claims
    ]


def _told(verdict: Verdict) -> str:
    return f"{verdict.pod} on {verdict.node}: {verdict.message}"
