"""What is written of a latency target: to the status, and from there to every pod."""

import math
from datetime import timedelta

from llmscaler.api.spec import Autoscaling
from llmscaler.api.status import LatencyStatus
from llmscaler.api.traffic import Costs, Target

# The figures change with every request, and each change of the costs is a write to every pod.
REFRESH_EVERY = timedelta(seconds=60)
COSTS_TOLERANCE = 0.1


def to_store(fresh: LatencyStatus | None, stored: LatencyStatus | None) -> LatencyStatus | None:
    if fresh is None or stored is None:
        return fresh
    is_old = fresh.time - stored.time >= REFRESH_EVERY
    is_settled = fresh.revision == stored.revision and fresh.costs and stored.costs
    if is_settled and not (is_old and _differ(fresh.costs, stored.costs)):
        fresh = fresh.model_copy(update={"costs": stored.costs})
    has_news = any(
        getattr(fresh, name) != getattr(stored, name)
        for name in ("replicas_needed", "problem", "costs", "revision")
    )
    return fresh if has_news or (is_old and fresh.message != stored.message) else stored


def target_of(policy: Autoscaling | None, status: LatencyStatus | None) -> Target | None:
    if not (policy and policy.latency):
        return None
    return Target(
        first_token_seconds=policy.latency.first_token_seconds,
        per_token_seconds=policy.latency.per_token_seconds,
        costs=status.costs if status else None,
    )


def _differ(one: Costs | None, other: Costs | None) -> bool:
    pairs = zip(vars(one).values(), vars(other).values(), strict=True)
    return not all(math.isclose(a, b, rel_tol=COSTS_TOLERANCE, abs_tol=1e-9) for a, b in pairs)
