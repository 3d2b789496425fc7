"""Pods that start and drain, behind a Service or behind balancers whose reports are delayed."""

import bisect
import heapq
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from llmscaler.api.load import LoadReport
from llmscaler.api.sidecar import Load
from llmscaler.api.spec import Balancer
from llmscaler.api.traffic import Target
from llmscaler.protocol import latency
from llmscaler.protocol.admission import Admission
from llmscaler.protocol.balancing import Candidate, choose
from llmscaler.protocol.metering import ArrivalMeter, EffortMeter
from llmscaler.simulator.engine import Engine, Profile, Request

# From a change in an engine until the balancers know: its sidecar gathers changes, and sends them.
REPORT_SECONDS = 0.02
# How often a sidecar reads its engine and looks for changes while balancers wait.
LOOK_SECONDS = 0.15


@dataclass(eq=False)
class Pod:
    name: str
    engine: Engine
    created: float
    serves_at: float
    admission: Admission
    effort: EffortMeter
    arrivals: ArrivalMeter = field(default_factory=ArrivalMeter)
    # As each balancer sees it.
    views: list["View"] = field(default_factory=list)
    serves: bool = False
    is_draining: bool = False
    report_is_due: bool = False

    @property
    def kv_cache(self) -> float:
        return min(self.engine.context_tokens / self.engine.profile.kv_tokens, 1)


@dataclass(eq=False, kw_only=True)
class View(Candidate):
    pod: Pod


@dataclass(eq=False)
class Front:
    """A balancer, or with no `spec.balancer` the activator."""

    queue: list[Request] = field(default_factory=list)
    views: list[View] = field(default_factory=list)
    arrivals: ArrivalMeter = field(default_factory=ArrivalMeter)


class Scaler(Protocol):
    def __call__(self, cluster: "Cluster") -> int:
        """The size, each second."""


class Cluster:
    def __init__(
        self, profile: Profile, balancer: Balancer | None, start_seconds: float, seed: int
    ) -> None:
        self.profile, self.balancer, self.start_seconds = profile, balancer, start_seconds
        self.now = 0.0
        self.pods: list[Pod] = []
        self.fronts = [Front() for _ in range(balancer.replicas if balancer else 1)]
        self.open_requests = 0
        # In the order in which they ended, or were refused.
        self.ended: list[Request] = []
        self.has_timed_a_start = False
        self._limits = balancer or Balancer()
        self._target: Target | None = None
        self._serving: list[Pod] = []
        self._dice = random.Random(seed)
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._serial = 0
        self._is_looking = False

    @property
    def size(self) -> int:
        return sum(not pod.is_draining for pod in self.pods)

    @property
    def serving(self) -> list[Pod]:
        return self._serving

    @property
    def queued(self) -> int:
        return sum(len(front.queue) for front in self.fronts)

    def aim_at(self, target: Target) -> None:
        self._target = target
        for pod in self.pods:
            pod.admission.pace = latency.Pace.of(target)

    def loads(self) -> dict[str, Load]:
        loads = {
            f"front-{number}": Load(queued=len(front.queue), arrivals=front.arrivals.totals())
            for number, front in enumerate(self.fronts)
        }
        for pod in self.pods:
            loads[pod.name] = Load(
                in_flight=pod.admission.requests,
                waiting_in_engine=len(pod.engine.waiting),
                arrivals=None if self.balancer else pod.arrivals.totals(),
                effort=pod.effort.totals,
            )
        return loads

    def run(self, requests: Sequence[Request], replicas: int, scaler: Scaler) -> Iterator[None]:
        """Pauses after each second, until every request has ended."""
        for _ in range(replicas):
            self._open(self._create())
        events, upcoming, second = self._events, iter(requests), 0
        request = next(upcoming, None)
        while request or self.open_requests:
            second += 1
            while True:
                arrives = request.arrived if request else math.inf
                if events and events[0][0] <= min(arrives, second):
                    self.now, _, handle, subject = heapq.heappop(events)
                    handle(subject)
                elif request and arrives <= second:
                    self.now = arrives
                    self._arrive(request)
                    request = next(upcoming, None)
                else:
                    break
            self.now = float(second)
            self._each_second()
            self._resize(scaler(self))
            yield

    def _at(self, time: float, handle: Callable[[Any], None], subject: object) -> None:
        self._serial += 1
        heapq.heappush(self._events, (time, self._serial, handle, subject))

    def _each_second(self) -> None:
        for pod in list(self.pods):
            if pod.is_draining and not pod.admission.requests:
                self.pods.remove(pod)
            elif pod.serves or pod.is_draining:
                engine = pod.engine
                engine.advance(self.now)
                self._read_gauges(pod)
                pod.effort.note_reading(
                    engine.generated, len(engine.waiting), engine.running, pod.kv_cache, self.now
                )
            elif pod.serves_at <= self.now:
                self._open(pod)
                self.has_timed_a_start = True
        overdue = self.now - self._limits.queue_timeout_seconds
        for front in self.fronts:
            count = bisect.bisect(front.queue, overdue, key=latency.ARRIVAL)
            for request in front.queue[:count]:
                self._end(request, front.arrivals)
            del front.queue[:count]
        self._dispatch()

    def _resize(self, size: int) -> None:
        staying = [pod for pod in self.pods if not pod.is_draining]
        if size == len(staying):
            return
        staying.sort(key=lambda pod: (pod.serves, pod.admission.requests, -pod.created))
        for pod in staying[: max(len(staying) - size, 0)]:
            pod.is_draining = True
            self._close(pod)
        # A drain is taken back before a pod is made.
        draining = [pod for pod in self.pods if pod.is_draining and pod.admission.requests]
        for _ in range(size - len(staying)):
            self._open(draining.pop()) if draining else self._create()

    def _create(self) -> Pod:
        self._serial += 1
        name, admission = f"pod-{self._serial}", Admission()
        admission.pace = latency.Pace.of(self._target)
        engine, serves_at = Engine(self.profile), self.now + self.start_seconds
        pod = Pod(name, engine, self.now, serves_at, admission, EffortMeter(admission))
        self.pods.append(pod)
        return pod

    def _open(self, pod: Pod) -> None:
        pod.serves, pod.is_draining = True, False
        self._serving.append(pod)
        pod.views = [View(pod.name, pod=pod) for _ in self.fronts]
        for front, view in zip(self.fronts, pod.views, strict=True):
            front.views.append(view)
        self._note_change(pod)

    def _close(self, pod: Pod) -> None:
        if pod.serves:
            pod.serves = False
            self._serving.remove(pod)
            for front, view in zip(self.fronts, pod.views, strict=True):
                front.views.remove(view)

    def _arrive(self, request: Request) -> None:
        self.open_requests += 1
        size, pick = request.size, self._dice.random()
        if self._serving and not self.balancer:
            pod = self._serving[int(pick * len(self._serving))]
            pod.arrivals.note_arrival(size)
            request.front = -1
            self._start(pod, request)
            return
        front = self.fronts[number := int(pick * len(self.fronts))]
        request.front = number
        front.arrivals.note_arrival(size)
        if len(front.queue) >= self._limits.max_queued_requests:
            self._end(request, front.arrivals)
        else:
            front.queue.append(request)
            self._dispatch_from(front)

    def _dispatch(self) -> None:
        waiting = [front for front in self.fronts if front.queue]
        # A place is left to the balancer whose request is older.
        for front in sorted(waiting, key=lambda each: each.queue[0].arrived):
            self._dispatch_from(front)

    def _dispatch_from(self, front: Front) -> None:
        queue, now = front.queue, self.now
        while queue:
            index, keeps_pace = latency.next_in_line(self._target, queue, now)
            if not (free := [view for view in front.views if view.takes(keeps_pace=keeps_pace)]):
                if not self._is_looking:
                    self._is_looking = True
                    self._at(now + LOOK_SECONDS, self._look, None)
                return
            view = choose(free, (), None)
            if view.pod.admission.has_room(now):
                view.chosen_at = now
                view.count(queue[index].size)
                self._start(view.pod, queue.pop(index))
            else:
                view.free_places = 0.0
                self._note_change(view.pod)

    def _start(self, pod: Pod, request: Request) -> None:
        engine, due = pod.engine, pod.engine.due
        request.ticket = pod.admission.enter(request.size, self.now)
        request.ticket.is_streamed = True
        engine.add(request, self.now)
        if engine.due != due:
            self._at(engine.due, self._happen, pod)
        self._note_change(pod)

    def _happen(self, pod: Pod) -> None:
        engine, admission = pod.engine, pod.admission
        if engine.due != self.now:
            return
        started, ended = engine.happen()
        if started and started.ticket:
            admission.note_output(started.ticket, self.now)
        for request in ended:
            assert request.ticket
            admission.leave(request.ticket, self.now)
            request.ticket = None
            front = pod if request.front < 0 else self.fronts[request.front]
            self._end(request, front.arrivals)
        if engine.due < math.inf:
            self._at(engine.due, self._happen, pod)
        self._note_change(pod)

    def _end(self, request: Request, meter: ArrivalMeter) -> None:
        self.open_requests -= 1
        self.ended.append(request)
        if target := self._target:
            wait = request.first_token - request.arrived
            extra = wait - latency.idle_prefill_seconds(target, request.size)
            rest = request.ended - request.first_token
            meter.note_end(wait, is_on_time=latency.is_on_time(target, extra, rest, request.output))

    def _read_gauges(self, pod: Pod) -> None:
        engine = pod.engine
        pod.admission.note_gauges(len(engine.waiting), engine.running, self.now, self.now)
        self._note_change(pod)

    def _look(self, _: None) -> None:
        self._is_looking = False
        for pod in self._serving:
            if pod.admission.needs_reading(self.now):
                self._read_gauges(pod)
            elif pod.admission.pace:
                self._note_change(pod)
        self._dispatch()

    def _note_change(self, pod: Pod) -> None:
        if not pod.report_is_due and (self.balancer or self.fronts[0].queue):
            pod.report_is_due = True
            self._at(self.now + REPORT_SECONDS, self._report, pod)

    def _report(self, pod: Pod) -> None:
        pod.report_is_due = False
        report: LoadReport = pod.admission.report(self.now)
        for view in pod.views:
            view.update(report)
        if any(front.queue for front in self.fronts):
            self._dispatch()
