"""`spec.autoscaling`: whether it is in charge, and what it decides."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from llmscaler.api.spec import Autoscaling, Spec
from llmscaler.api.status import AutoscalingStatus, Decision, Status
from llmscaler.common.models import merged
from llmscaler.plan.actions import Scale
from llmscaler.plan.autoscaling import schedules, signals, targets
from llmscaler.plan.autoscaling.demand import TICK_SECONDS
from llmscaler.plan.autoscaling.stabilization import Recommendation, choose, deadlines
from llmscaler.plan.groups import sizing
from llmscaler.plan.status.conditions import ConditionUpdate
from llmscaler.state.world import World

CONDITION = "Autoscaling"
KEPT_DECISIONS = 10
DEFAULT_REPLICAS: int = Spec.model_fields["replicas"].default
# A restarted operator hears nothing for a moment, which must not restart the window. After a
# longer silence, nobody knows how high the need was.
TOLERATED_SILENCE = timedelta(seconds=15)
# An open window is stamped this often. A gap of two stamps means that no operator was watching.
CHECK_IN_EVERY = timedelta(seconds=60)


@dataclass(frozen=True)
class Scaling:
    condition: ConditionUpdate
    memory: AutoscalingStatus
    action: Scale | None = None
    # When to look again if nothing changes.
    due: datetime | None = None

    @property
    def lacks_data(self) -> bool:
        return self.condition.status == "Unknown"


def with_size_kept(world: World) -> tuple[World, int | None]:
    """Taking `replicas` out of a manifest resets it to its default, which nobody has asked for.

    Returns the world with the size that it had, and what it was reset to.
    """
    deployment = world.deployment
    spec = deployment.spec if deployment else None
    if not (deployment and spec and (spec.autoscaling or world.hpa)):
        return world, None
    before = deployment.status.desired_replicas
    is_reset = spec.replicas == DEFAULT_REPLICAS and deployment.size_is_from_manifest
    if not is_reset or before <= sizing.reachable(spec, DEFAULT_REPLICAS):
        return world, None
    spec = spec.model_copy(update={"replicas": before})
    return replace(world, deployment=replace(deployment, spec=spec)), DEFAULT_REPLICAS


def restore(spec: Spec, reset_to: int, status: Status, now: datetime) -> Scale:
    reason = "the manifest has reset spec.replicas, which is autoscaled"
    decision = Decision(time=now, from_replicas=reset_to, to_replicas=spec.replicas, reason=reason)
    memory = status.autoscaling or AutoscalingStatus()
    decisions = [*memory.decisions, decision][-KEPT_DECISIONS:]
    return Scale(decision, merged(memory, AutoscalingStatus(decisions=decisions)))


def autoscale(world: World, spec: Spec, status: Status, now: datetime) -> Scaling | None:
    if spec.autoscaling is None:
        return None
    scaling = _decide(world, spec, spec.autoscaling, status, now)
    moments = [scaling.due]
    if spec.autoscaling.latency:
        moments.append(now + timedelta(seconds=TICK_SECONDS))
    if plans := spec.autoscaling.schedules:
        moments.append(schedules.next_change(plans, schedules.lead_of(status.start_seconds), now))
    return replace(scaling, due=min(filter(None, moments), default=None))


def _decide(
    world: World, spec: Spec, policy: Autoscaling, status: Status, now: datetime
) -> Scaling:
    memory = status.autoscaling or AutoscalingStatus()
    latency = targets.to_store(world.latency, memory.latency)
    memory = merged(memory, AutoscalingStatus(latency=latency))
    without_window = merged(memory, AutoscalingStatus(lows=[]))
    if world.hpa:
        message = f"HorizontalPodAutoscaler {world.hpa} sets the size; delete it to autoscale here"
        condition = ConditionUpdate(CONDITION, "False", "HPAInCharge", message)
        # An HPA leaves a size of 0 alone, and the activator is about to go.
        is_called = any(pod.state and pod.state.load.queued for pod in world.balancers)
        if spec.replicas == 0 and (is_called or any(not pod.deleted for pod in world.activators)):
            return _scaled(
                condition,
                without_window,
                spec,
                Recommendation(1, "handing over to an HPA", without_window),
                now,
            )
        return Scaling(condition, without_window)
    if spec.paused:
        return Scaling(
            ConditionUpdate(CONDITION, "False", "Paused", "spec.paused is set"), without_window
        )

    if memory.lows and now - (memory.lows_checked or now) > 2 * CHECK_IN_EVERY:
        memory = without_window
    readings = signals.read(world, policy)
    condition = ConditionUpdate(CONDITION, "True", "Active", "every target can be read")
    if latency and latency.problem:
        message = f"no size would meet autoscaling.latency: {latency.problem}"
        condition = ConditionUpdate(CONDITION, "False", "TargetUnreachable", message)
    if missing := "; ".join(signal.missing for signal in readings if signal.missing):
        condition = ConditionUpdate(
            CONDITION, "Unknown", "MissingData", f"not shrinking: {missing}"
        )
        if now - _missing_since(status, now) > TOLERATED_SILENCE:
            memory = without_window
    idle_since = signals.idle_since(world, now)
    recommendation = choose(
        policy, spec.replicas, readings, memory, idle_since, now, status.start_seconds
    )
    if recommendation.replicas != spec.replicas:
        return _scaled(condition, memory, spec, recommendation, now)
    memory = recommendation.memory
    if memory.lows and now - (memory.lows_checked or now) >= CHECK_IN_EVERY:
        memory = merged(memory, AutoscalingStatus(lows_checked=now))
    return Scaling(condition, memory, due=_due(policy, memory, idle_since, now))


def _due(
    policy: Autoscaling, memory: AutoscalingStatus, idle_since: datetime | None, now: datetime
) -> datetime | None:
    moments = list(deadlines(policy, memory, idle_since))
    if memory.lows and memory.lows_checked:
        moments.append(memory.lows_checked + CHECK_IN_EVERY)
    return min((each for each in moments if each > now), default=None)


def _scaled(
    condition: ConditionUpdate,
    memory: AutoscalingStatus,
    spec: Spec,
    recommendation: Recommendation,
    now: datetime,
) -> Scaling:
    decision = Decision(
        time=now,
        from_replicas=spec.replicas,
        to_replicas=recommendation.replicas,
        reason=recommendation.reason,
    )
    decisions = [*memory.decisions, decision][-KEPT_DECISIONS:]
    return Scaling(
        condition,
        memory,
        Scale(decision, merged(recommendation.memory, AutoscalingStatus(decisions=decisions))),
    )


def _missing_since(status: Status, now: datetime) -> datetime:
    unknown = (c for c in status.conditions if (c.type, c.status) == (CONDITION, "Unknown"))
    return next((condition.last_transition_time for condition in unknown), now)
