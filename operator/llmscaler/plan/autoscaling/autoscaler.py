"""`spec.autoscaling`: whether it is in charge, and what it decides."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from llmscaler.api.spec import Autoscaling, Spec
from llmscaler.api.status import AutoscalingStatus, Decision, Status
from llmscaler.common.models import merged
from llmscaler.plan.actions import Scale
from llmscaler.plan.autoscaling import signals
from llmscaler.plan.autoscaling.stabilization import Choice, choose, deadlines
from llmscaler.plan.status.conditions import Claim
from llmscaler.state.world import World

CONDITION = "Autoscaling"
KEPT_DECISIONS = 10
# A restarted operator hears nothing for a moment, which must not restart the window. After a
# longer silence, nobody knows how high the need was.
TOLERATED_SILENCE = timedelta(seconds=15)
# An open window is stamped this often. A gap of two stamps means that no operator was watching.
CHECK_IN_EVERY = timedelta(seconds=60)


@dataclass(frozen=True)
class Scaling:
    claim: Claim
    memory: AutoscalingStatus
    action: Scale | None = None
    # When to look again if nothing changes.
    due: datetime | None = None

    @property
    def lacks_data(self) -> bool:
        return self.claim.status == "Unknown"


def autoscale(world: World, spec: Spec, status: Status, now: datetime) -> Scaling | None:
    if spec.autoscaling is None:
        return None
    memory = status.autoscaling or AutoscalingStatus()
    forgetful = merged(memory, AutoscalingStatus(lows=[]))
    if world.hpa:
        message = f"HorizontalPodAutoscaler {world.hpa} sets the size; delete it to autoscale here"
        claim = Claim(CONDITION, "False", "HPAInCharge", message)
        # An HPA leaves a size of 0 alone, and the activator is about to go.
        if spec.replicas == 0 and any(not pod.deleted for pod in world.activators):
            return _scaled(
                claim, forgetful, spec, Choice(1, "handing over to an HPA", forgetful), now
            )
        return Scaling(claim, forgetful)
    if spec.paused:
        return Scaling(Claim(CONDITION, "False", "Paused", "spec.paused is set"), forgetful)

    if memory.lows and now - (memory.lows_checked or now) > 2 * CHECK_IN_EVERY:
        memory = forgetful
    readings = signals.read(world, spec.autoscaling)
    claim = Claim(CONDITION, "True", "Active", "every target can be read")
    if missing := "; ".join(signal.missing for signal in readings if signal.missing):
        claim = Claim(CONDITION, "Unknown", "MissingData", f"not shrinking: {missing}")
        if now - _missing_since(status, now) > TOLERATED_SILENCE:
            memory = forgetful
    idle_since = signals.idle_since(world, now)
    choice = choose(spec.autoscaling, spec.replicas, readings, memory, idle_since, now)
    if choice.replicas != spec.replicas:
        return _scaled(claim, memory, spec, choice, now)
    memory = choice.memory
    if memory.lows and now - (memory.lows_checked or now) >= CHECK_IN_EVERY:
        memory = merged(memory, AutoscalingStatus(lows_checked=now))
    return Scaling(claim, memory, due=_due(spec.autoscaling, memory, idle_since, now))


def _due(
    policy: Autoscaling, memory: AutoscalingStatus, idle_since: datetime | None, now: datetime
) -> datetime | None:
    moments = list(deadlines(policy, memory, idle_since))
    if memory.lows and memory.lows_checked:
        moments.append(memory.lows_checked + CHECK_IN_EVERY)
    return min((each for each in moments if each > now), default=None)


def _scaled(
    claim: Claim, memory: AutoscalingStatus, spec: Spec, choice: Choice, now: datetime
) -> Scaling:
    decision = Decision(
        time=now, from_replicas=spec.replicas, to_replicas=choice.replicas, reason=choice.reason
    )
    decisions = [*memory.decisions, decision][-KEPT_DECISIONS:]
    return Scaling(
        claim,
        memory,
        Scale(decision, merged(choice.memory, AutoscalingStatus(decisions=decisions))),
    )


def _missing_since(status: Status, now: datetime) -> datetime:
    unknown = (c for c in status.conditions if (c.type, c.status) == (CONDITION, "Unknown"))
    return next((condition.last_transition_time for condition in unknown), now)
