"""What must always be true in the model. docs/development/testing.md gives the exceptions."""

from collections import Counter
from functools import partial

from llmscaler.api import names
from llmscaler.api.sidecar import LINGER_SHARE
from llmscaler.state.parse import progress_of
from tests.builders import check_status
from tests.simulation.api_server import DEPLOYMENTS, PODS, holds, is_deleted
from tests.simulation.capacity import Capacity, is_in_service
from tests.simulation.clock import seconds_of
from tests.simulation.gangs import Gangs
from tests.simulation.machines import EXPORTER_AGE
from tests.simulation.repair import LONG_STEP, SHORT_STEP, Repair
from tests.simulation.service import Service
from tests.simulation.surge import Surge
from tests.simulation.traffic import address_of
from tests.simulation.view import View


class Violation(AssertionError):  # noqa: N818
    def __init__(self, invariant, detail):
        super().__init__(invariant, detail)
        self.invariant = invariant

    def __str__(self):
        return ": ".join(self.args)


class Checks:
    def __init__(self, cluster, weather):
        # Kept, not raised: the operator's own error handling lies between here and the caller.
        self.violations = []
        self._cluster, self._weather = cluster, weather
        self._view = None
        self.capacity = Capacity(cluster, partial(self._fail, "capacity"))
        self.service = Service(cluster, self.capacity, partial(self._fail, "no lost request"))
        self.surge = Surge(self.capacity, partial(self._fail, "surge"))
        self.repair = Repair(cluster, self.capacity, partial(self._fail, "repair"))
        self.gangs = Gangs(cluster, self.capacity, partial(self._fail, "whole gangs"))
        # Followers that the operator has deleted, and whose engine it means to keep.
        self._spared = set()
        # Pods whose GPUs no exporter had listed yet when their engine was last asked for a size.
        self._unlisted = set()
        # Pods that it knew to be deleted when it last asked their engine for a size.
        self._known_to_go = set()
        # By leader: when it was last asked for a size, and when its drain was last taken back.
        self._asked_at, self._returned_at = Counter(), Counter()

    def planning(self, operator):
        self._view = View(operator)
        self.capacity.planning(self._view)

    def disturbed(self):
        """A user or a fault has done something."""
        self.repair.restart()

    def stepped(self, operator, seconds):
        seconds = 0 if self._links_fail(operator) else seconds
        self.repair.step(seconds)
        self.surge.step(min(seconds, SHORT_STEP))
        self.gangs.step(min(seconds, LONG_STEP))

    def cut(self, request, pod):
        self.service.cut(request, pod)

    def written(self, plural, old, new):
        """The operator has changed an object."""
        if plural == DEPLOYMENTS and new.get("status") != old.get("status"):
            self._status(new["status"])
        pod = self._cluster.pods.get(new["metadata"]["name"]) if plural == PODS else None
        if pod is None:
            return
        before, after = progress_of(old), progress_of(new)
        if is_deleted(new) and not is_deleted(old):
            self._deleted(pod, after)
        if holds(old, names.GATE) != holds(new, names.GATE):
            self.service.gate_moved(pod)
        if pod.engine and after.intent.ranks != before.intent.ranks:
            self._asked(pod, after.intent.ranks)
        self.capacity.written(pod)
        self.gangs.written(pod, old, new)
        if before.leaving_since and not after.leaving_since:
            self._returned_at[pod] = self._cluster.api.version
        if old["metadata"].get("finalizers") and not new["metadata"].get("finalizers"):
            self._let_go(pod, after)
        if after.verdict and not before.verdict:
            self._judged(pod, after.verdict)
        if after.vacancy and after.vacancy != before.vacancy:
            self._judged_vacancy(pod, after.vacancy)

    def resizing(self, pod):
        """Its sidecar is about to call the engine."""
        for other in self._fellows(pod) if is_in_service(pod) else ():
            asked, returned = (
                max(at[pod], at[other]) for at in (self._asked_at, self._returned_at)
            )
            if other.sidecar.resizing and other.revision == pod.revision and asked >= returned:
                self._fail("one resize", f"{pod.name} begins while {other.name} is resizing")

    def drained_for(self, follower):
        """A follower's hook takes its whole engine down."""
        if follower in self._spared:
            self._fail("no early deletion", f"the deletion of {follower.name} ends its engine")

    def growing(self, engine, gpus):
        """Ray has chosen these for new ranks."""
        now = self._cluster.clock.seconds
        for gpu in gpus:
            if gpu.pod in self._spared:
                self._fail(
                    "no early deletion", f"{gpu.pod.name} is given a rank after its deletion"
                )
            elif gpu.pod.sidecar.terminating and gpu.pod not in self._known_to_go:
                # Its hook found no growth asked for, and the operator had not heard of the hook.
                gpu.pod.doomed = True
            machine = gpu.pod.machine
            can_be_known = machine.source and now > machine.blind_until + EXPORTER_AGE
            if gpu.leftovers and can_be_known and gpu.pod not in self._unlisted:
                self._fail("clean growth", f"{engine.leader.name} grows onto {gpu.id}")

    def _links_fail(self, operator):
        cluster, now = self._cluster, self._cluster.clock.seconds
        if operator is None or self._weather.mishap_at == now or operator.is_behind:
            return True
        silences = [cluster.router.unreachable_until]
        silences += [machine.blind_until for machine in cluster.machines.values()]
        silences += [pod.cut_off_until for pod in cluster.pods.values()]
        silences += [pod.sidecar.ray_silent_until for pod in self.capacity.engines if pod.sidecar]
        return now < max(silences)

    def _deleted(self, pod, progress):
        cluster = self._cluster
        cluster.counts["pods: deleted by the operator"] += 1
        leader = pod.leader or pod
        sidecar = leader.sidecar
        if pod.sidecar is None or sidecar is None or (pod.follows and not pod.leader):
            return
        if leader.engine and (sidecar.wedged or self._has_stood_still_too_long(leader)):
            return
        waited = cluster.clock.seconds - seconds_of(progress.leaving_since or cluster.clock.now())
        timeout = min(pod.drain_seconds, leader.drain_seconds)
        if not pod.follows:
            # A router that will not let go is waited for only so long.
            called = address_of(pod) in cluster.router.in_use
            if sidecar.requests and waited < timeout * (LINGER_SHARE if called else 1):
                self._fail("no early deletion", f"{pod.name} has {len(sidecar.requests)} requests")
        elif leader.engine.serving and leader.engine.holds_rank(pod):
            ends_anyway = is_deleted(leader.body) or sidecar.terminating
            engine_is_due = progress_of(leader.body).leaving_since if leader.body else True
            overdue = engine_is_due and waited >= timeout
            if not (ends_anyway or overdue):
                self._fail("no early deletion", f"{pod.name} holds a rank")
        elif leader.body and not progress_of(leader.body).leaving_since:
            self._spared.add(pod)

    def _has_stood_still_too_long(self, pod):
        since, limit = pod.engine.frozen_at, pod.revision.health.unresponsive_seconds
        return since is not None and self._cluster.clock.seconds - since >= limit

    def _let_go(self, pod, progress):
        used_a_gpu = any(each.pod is pod for gpu in pod.gpus for each in gpu.memory)
        if used_a_gpu and pod.owner and not progress.verdict:
            self._fail("true release", f"{pod.name} goes with memory in use and no verdict")

    def _asked(self, pod, ranks):
        self._asked_at[pod] = self._cluster.api.version
        for each in self._cluster.pods.values():
            if pod in (each, each.leader) and each.body and each.machine:
                if each.name in self._view.bodies and is_deleted(self._view.bodies[each.name]):
                    self._known_to_go.add(each)
                unlisted = each.machine.source == "exporter" and not progress_of(each.body).devices
                (self._unlisted.add if unlisted else self._unlisted.discard)(each)
        seen = self._view.states.get(pod.name)
        if seen and seen.resize and seen.resize.phase == "Calling":
            if ranks != seen.resize.target:
                self._fail("one resize", f"{pod.name} is asked for {ranks} during a call")
        elif seen and seen.placement and ranks not in (None, seen.placement.size):
            for other in self._fellows(pod):
                state = self._view.states.get(other.name)
                if state and state.resize and state.resize.running:
                    self._fail("one resize", f"{pod.name} is asked while {other.name} is resizing")

    def _fellows(self, pod):
        """The other engines that take requests."""
        leaders = (each for each in self._cluster.pods.values() if each.engine and each.sidecar)
        return [
            each
            for each in leaders
            if each is not pod and each.owner == pod.owner and is_in_service(each)
        ]

    def _judged(self, pod, verdict):
        self._cluster.counts[f"verdicts: {verdict.outcome}"] += 1
        if verdict.outcome != "Released":
            return
        held = [gpu.id for gpu in pod.gpus if any(each.pod is pod for each in gpu.memory)]
        if held or pod.stage not in ("Holding", "Ended") or not pod.machine.source:
            self._fail("true release", f"{pod.name} is {pod.stage}, and has memory on {held}")

    def _judged_vacancy(self, pod, verdict):
        held = [gpu.id for gpu in pod.gpus if gpu.leftovers]
        engine = (pod.leader or pod).engine
        if verdict.outcome == "Released" and held and engine and engine.serving:
            self._fail("true release", f"{held} of {pod.name} hold no rank, but are in use")

    def _status(self, status):
        try:
            check_status(status)
        except AssertionError as error:
            self._fail("conditions", str(error) or f"Ready, with {status}")
        for verdict in status.get("gpuVerdicts", []):
            machine = self._cluster.machines.get(verdict["node"])
            if machine and verdict["outcome"] == "Leaked" and not verdict.get("leaks"):
                left = (each for gpu in machine.gpus for each in gpu.leftovers)
                if any(each.pod.name == verdict["pod"] for each in left):
                    self._fail("true release", f"the leak of {verdict['pod']} is not over")

    def _fail(self, invariant, detail):
        self.violations.append(Violation(invariant, detail))
