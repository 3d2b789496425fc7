"""The conditions. Exactly one of Ready, Reconciling and Stalled is true, as kstatus expects."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from llmscaler.api.status import Condition, Truth, Verdict
from llmscaler.plan.gpu.rank_release import is_unconfirmed
from llmscaler.state.world import LLMDeployment, Pod

MainCondition = Literal["Ready", "Reconciling", "Stalled"]
MAIN_CONDITIONS: tuple[MainCondition, ...] = ("Ready", "Reconciling", "Stalled")


@dataclass(frozen=True)
class ConditionUpdate:
    type: str
    status: Truth
    reason: str
    message: str


def main_conditions(which: MainCondition, reason: str, message: str) -> list[ConditionUpdate]:
    return [
        ConditionUpdate(each, "True" if each == which else "False", reason, message)
        for each in MAIN_CONDITIONS
    ]


def gpus_released(verdicts: Sequence[Verdict], pods: Sequence[Pod]) -> ConditionUpdate:
    """Never true by a timeout."""
    kind = "GPUsReleased"
    if leaks := [each for each in verdicts if each.leaks]:
        return ConditionUpdate(
            kind, "False", "Leaked", "; ".join(_describe(each) for each in leaks[-3:])
        )
    staying = [pod for pod in pods if not pod.progress.verdict]
    in_pods = [pod.progress.vacancy for pod in staying if pod.progress.vacancy]
    if zombies := [each for each in in_pods if each.outcome == "Leaked"]:
        return ConditionUpdate(
            kind, "False", "Leaked", "; ".join(_describe(each) for each in zombies[-3:])
        )
    for pod in staying:
        if (pod.deleted and pod.finalizer and pod.node) or is_unconfirmed(pod):
            return ConditionUpdate(
                kind, "Unknown", "Releasing", f"waiting for the GPUs of {pod.name}"
            )
    if not (verdicts or in_pods):
        return ConditionUpdate(kind, "True", "NothingToRelease", "no pod with a GPU has left yet")
    last = max([*in_pods, *verdicts[-1:]], key=lambda each: each.time)
    if last.outcome == "Leaked":
        return ConditionUpdate(
            kind, "True", "LeakFreed", f"what {last.pod} leaked on {last.node} is free now"
        )
    return ConditionUpdate(
        kind, "True" if last.outcome == "Released" else "Unknown", last.outcome, _describe(last)
    )


def with_timestamps(
    updates: Sequence[ConditionUpdate], deployment: LLMDeployment, now: datetime
) -> list[Condition]:
    since = {
        (old.type, old.status): old.last_transition_time for old in deployment.status.conditions
    }
    return [
        Condition(
            type=condition.type,
            status=condition.status,
            reason=condition.reason,
            message=condition.message,
            last_transition_time=since.get(
                (condition.type, condition.status), now.replace(microsecond=0)
            ),
            observed_generation=deployment.generation,
        )
        for condition in updates
    ]


def _describe(verdict: Verdict) -> str:
    return f"{verdict.pod} on {verdict.node}: {verdict.message}"
