"""`autoscaling.latency`: follows a deployment's traffic, and says what size it calls for."""

import math
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, zip_longest

from llmscaler.api.sidecar import Load
from llmscaler.api.spec import MAX_RANKS, Autoscaling, Latency
from llmscaler.api.status import LatencyStatus
from llmscaler.api.traffic import WAIT_BOUNDS, Arrivals, Costs, Effort
from llmscaler.plan.autoscaling import work
from llmscaler.plan.autoscaling.costs import CostLearner, prices
from llmscaler.protocol.latency import slowest_step

TICK_SECONDS = 4
# In stabilization windows: the present level's span, and how long swings are remembered. A swing
# that is MEMORY old counts about a third.
LEVEL, MEMORY, REMEMBERED = 0.4, 3, 4
MOST_TICKS = 900
# Swings are gone through on one tick in so many.
TICKS_PER_REVIEW = 3
RECENT_SECONDS, OUTCOME_SECONDS = 60, 300
# A Service loads its pods unevenly, so only this share of their time can be used.
USABLE_BEHIND_A_SERVICE = 0.88
# Against the unforeseen: a tenth as many late as the usual share take this much more.
USUAL_LATE_SHARE, MARGIN_PER_NINE = 0.05, 1.2
# Headroom doubles in about this time if every request is late.
HEADROOM_SECONDS = 200
MOST_HEADROOM = 2.0
# Until one has been timed.
START_SECONDS = 120


@dataclass(frozen=True)
class Reading:
    policy: Autoscaling
    revision: str
    # By pod, and those among them that are engines of that revision.
    loads: Mapping[str, Load]
    updated: Collection[str]
    serving_ranks: int
    has_balancer: bool
    start_seconds: float | None
    # Costs are those of one data-parallel rank, and sizes count replicas.
    ranks_per_replica: int = 1


class Demand:
    def __init__(self, stored: LatencyStatus | None = None) -> None:
        self.status = stored
        self._revision = stored.revision if stored else None
        self._learner = CostLearner(stored.costs if stored else None, is_same_engine=True)
        self._headroom = stored.headroom if stored else 1.0
        self._ticks: deque[work.Tick] = deque(maxlen=MOST_TICKS)
        self._loads: dict[str, Load] = {}
        self._read_at: datetime | None = None
        # Decaying counts of the requests that have ended.
        self._late, self._waits = 0.0, list[float]()
        self._for_swings, self._ticks_seen = 0.0, 0
        self._enough_seconds = self._idle_seconds = self._usual_size = 0.0

    def observe(self, reading: Reading, now: datetime) -> None:
        seconds = (now - (self._read_at or now)).total_seconds()
        if self._read_at and 0 <= seconds < TICK_SECONDS:
            return
        self._read_at = now
        if reading.revision != self._revision:
            self._revision, self._headroom = reading.revision, 1.0
            self._learner = CostLearner(self._learner.costs, is_same_engine=False)
        arrived, efforts = self._changes(reading)
        if seconds <= 0:
            return
        self._ticks.append(work.Tick(seconds, arrived.requests, arrived.size))
        self._learner.age(seconds)
        self._learner.learn(efforts)
        is_idle = not (arrived.requests or any(each.requests for each in reading.loads.values()))
        self._idle_seconds = self._idle_seconds + seconds if is_idle else 0
        self._note_outcomes(arrived, seconds, reading)
        self.status = self._status(reading, now)

    def _changes(self, reading: Reading) -> tuple[Arrivals, list[tuple[Effort, Effort]]]:
        requests = size = late = 0.0
        waits, efforts = list[float](), []
        for uid, load in reading.loads.items():
            last = self._loads.get(uid)
            if load.arrivals and last and (old := last.arrivals):
                # Its sidecar may have been restarted.
                new, old = (
                    load.arrivals,
                    old if old.requests <= load.arrivals.requests else Arrivals(),
                )
                requests += new.requests - old.requests
                size += max(new.size - old.size, 0)
                late += max(new.late - old.late, 0)
                counts = zip_longest(waits, new.waits, old.waits, fillvalue=0)
                waits = [each + max(after - before, 0) for each, after, before in counts]
            if load.effort and uid in reading.updated:
                before = last.effort if last and last.effort else Effort()
                efforts.append(
                    (before if before.samples <= load.effort.samples else Effort(), load.effort)
                )
        self._loads = dict(reading.loads)
        return Arrivals(requests=requests, size=size, late=late, waits=waits), efforts

    def _note_outcomes(self, arrived: Arrivals, seconds: float, reading: Reading) -> None:
        kept = math.exp(-seconds / OUTCOME_SECONDS)
        self._late = self._late * kept + arrived.late
        counts = zip_longest(self._waits, arrived.waits, fillvalue=0)
        self._waits = [old * kept + new for old, new in counts]
        # What is late for want of pods that are starting says nothing against the model.
        needed = self.status.replicas_needed if self.status else None
        is_enough = needed is not None and reading.serving_ranks >= needed
        self._enough_seconds = self._enough_seconds + seconds if is_enough else 0
        usual = sum(self._waits) * (1 - kept)
        if self._enough_seconds >= RECENT_SECONDS and usual and reading.policy.latency:
            allowed = sum(arrived.waits) * (1 - reading.policy.latency.percent / 100)
            excess = (arrived.late - allowed) / max(usual, sum(arrived.waits), 1)
            headroom = self._headroom * 2 ** (
                excess * min(seconds, 2 * TICK_SECONDS) / HEADROOM_SECONDS
            )
            self._headroom = min(max(headroom, 1.0), MOST_HEADROOM)

    def _status(self, reading: Reading, now: datetime) -> LatencyStatus:
        latency, costs = reading.policy.latency, self._learner.costs
        assert latency
        recent, ended = self._last(RECENT_SECONDS), sum(self._waits)
        rate = sum(each.requests for each in recent) / sum(each.seconds for each in recent)
        on_time = 100 * max(1 - self._late / ended, 0) if ended >= 1 else None
        message = f"{_short(rate):g} requests a second arrive"
        needed = per_replica = problem = None
        if costs:
            problem = self._problem(latency, costs, on_time)
            needed, per_replica = self._needed(reading, latency, costs)
            message += f"; a replica can serve {per_replica:g} on time" if per_replica else ""
        else:
            message += "; what a replica can serve is not known yet"
        message += "" if on_time is None else f"; {on_time:.1f}% have been on time"
        return LatencyStatus(
            message=message,
            replicas_needed=needed,
            requests_per_second=_short(rate),
            requests_per_replica=per_replica,
            on_time_percent=on_time and round(on_time, 1),
            tail_seconds=self._tail(),
            problem=problem,
            headroom=_short(self._headroom),
            costs=costs,
            revision=reading.revision,
            time=now,
        )

    def _needed(self, reading: Reading, latency: Latency, costs: Costs) -> tuple[int, float | None]:
        window = max(reading.policy.stabilization_seconds, TICK_SECONDS)
        level = self._last(LEVEL * window)
        requests = sum(each.requests for each in level)
        size = sum(each.size for each in level) / requests if requests else self._usual_size
        self._usual_size = size
        late_share = 1 - latency.percent / 100
        usable = 1 if reading.has_balancer else USABLE_BEHIND_A_SERVICE
        usable /= MARGIN_PER_NINE ** math.log10(USUAL_LATE_SHARE / late_share)
        # More pods would not make an engine any faster.
        factor = (1 if self._is_too_slow(latency, costs) else self._headroom) / usable
        factor /= reading.ranks_per_replica
        per_request, per_byte = (factor * p for p in prices(costs, latency.per_token_seconds, size))
        start_seconds = reading.start_seconds or START_SECONDS
        if self._ticks_seen % TICKS_PER_REVIEW == 0:
            past = work.priced(self._last(REMEMBERED * window), per_request, per_byte)
            self._for_swings = work.smallest_size(
                work.at_todays_level(past, LEVEL * window, start_seconds),
                late_share,
                latency.first_token_seconds,
                MEMORY * window,
                has_balancer=reading.has_balancer,
            )
        self._ticks_seen += 1
        recent, price = self._last(min(RECENT_SECONDS, window)), per_request + size * per_byte
        offered = sum(each.amount for each in work.priced(recent, per_request, per_byte))
        offered /= sum(each.seconds for each in recent)
        backlog = price * sum(each.waiting or 0 for each in reading.loads.values())
        soon = work.to_catch_up(offered, backlog, reading.serving_ranks, start_seconds)
        is_idle = self._idle_seconds >= reading.policy.idle_seconds
        needed = 0 if is_idle else min(max(self._for_swings, soon), MAX_RANKS)
        return math.ceil(needed), _short(1 / price) if price else None

    def _problem(self, latency: Latency, costs: Costs, on_time: float | None) -> str | None:
        if self._is_too_slow(latency, costs):
            seconds = _short(costs.step_seconds + costs.token_seconds)
            return f"a token takes {seconds:g} s even on an idle engine"
        if self._headroom >= MOST_HEADROOM and (on_time or 0) < latency.percent:
            return "requests are late even on twice the size that their work takes"
        return None

    def _is_too_slow(self, latency: Latency, costs: Costs) -> bool:
        pace = latency.per_token_seconds
        return pace is not None and slowest_step(pace, costs) is None

    def _last(self, seconds: float) -> list[work.Tick]:
        ticks, covered = [], 0.0
        for tick in reversed(self._ticks):
            ticks.append(tick)
            if (covered := covered + tick.seconds) >= seconds:
                break
        return ticks[::-1]

    def _tail(self) -> float | None:
        most = 0.99 * sum(self._waits)
        counts = zip(WAIT_BOUNDS, accumulate(self._waits), strict=False)
        return next((bound for bound, count in counts if count >= most >= 0.99), None)


def _short(value: float) -> float:
    return float(f"{value:.3g}")
