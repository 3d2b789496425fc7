"""A pod as it really is, and what its kubelet reports of it."""

from llmscaler.api import names
from llmscaler.api.spec import Revision
from llmscaler.manifests.sidecar_container import HOLD_MARGIN_SECONDS
from tests.simulation.api_server import PODS, holds, is_deleted
from tests.simulation.clock import NEVER
from tests.simulation.engines import RESTART_SECONDS, Engine
from tests.simulation.sidecars import Follower, Front, Leader

MISSING_IMAGE = "missing"


class Pod:
    def __init__(self, cluster, body):
        metadata = body["metadata"]
        self.cluster = cluster
        self.name, self.uid = metadata["name"], metadata["uid"]
        self.owner = metadata["ownerReferences"][0]["uid"]
        self.revision = Revision.model_validate_json(
            metadata["annotations"][names.REVISION_ANNOTATION]
        )
        role = metadata["labels"].get(names.ROLE_LABEL, "activator")
        self.engine = Engine(self) if role == "leader" else None
        self.follows = role == "follower"
        self.leader = (
            cluster.pods.get(metadata["labels"][names.ENGINE_LABEL]) if self.follows else None
        )
        self.machine, self.gpus, self.ip, self.sidecar = None, [], None, None
        # Pending, Starting, Running, PreStop, Stopping, Holding, Ended.
        self.stage, self._stage_ends = "Pending", NEVER
        self.runs_from = NEVER
        self.joins_after = cluster.delay(0, 10)
        # From the operator alone.
        self.cut_off_until = -NEVER
        self._killed_at = NEVER
        self._restarts, self._last_words = 0, ""
        self._reported = None

    @property
    def body(self):
        return self.cluster.api.find(PODS, self.name)

    def runs(self, now):
        """Whether the engine's container does."""
        return now >= self.runs_from

    def bind(self, machine):
        self.machine = machine
        self.gpus = self.cluster.random.sample(machine.free, self.revision.gpus_per_pod)
        for gpu in self.gpus:
            gpu.pod = self
        self._enter("Starting", self.cluster.delay(0, 5))

    def step(self, now):
        deleted = is_deleted(self.body)
        if self.stage == "Ended":
            return self._report_end() if self.machine and self.machine.lost_at is None else None
        if deleted and self.stage in ("Pending", "Starting"):
            return self.end()
        if self.stage == "Starting" and now >= self._stage_ends:
            self._start(now)
        if self.sidecar:
            if self.engine:
                self.engine.step(now)
            self.sidecar.step()
            if deleted:
                self._terminate(now)
        return self._report(now) if self.sidecar else None

    def crash(self, last_words):
        """Its engine's container exits, and is started again unless the pod is on its way out."""
        self._stop_container()
        if self.stage == "Running":
            self.runs_from = self.cluster.clock.seconds + RESTART_SECONDS
            self._restarts, self._last_words = min(self._restarts + 1, 2), last_words

    def end(self):
        self._stop_container()
        for gpu in self.gpus:
            gpu.pod = None if gpu.pod is self else gpu.pod
        self.sidecar = None
        self._enter("Ended")

    def _enter(self, stage, seconds=NEVER):
        self.stage, self._stage_ends = stage, self.cluster.clock.seconds + seconds
        self.cluster.note(f"{self.name} is {stage}")

    def _start(self, now):
        self.ip = self.cluster.take_address()
        self.sidecar = (Leader if self.engine else Follower if self.follows else Front)(self)
        self.runs_from = NEVER if self.revision.engine.image == MISSING_IMAGE else now
        self._enter("Running")

    def _stop_container(self):
        self.runs_from = NEVER
        if self.sidecar:
            self.cluster.clients.cut(self.sidecar)
        if self.engine:
            self.engine.stop()
        elif self.leader and self.leader.engine.holds_rank(self):
            self.leader.crash("a rank has died")

    def _terminate(self, now):
        sidecar = self.sidecar
        if self.stage == "Running":
            self._killed_at = now + self.cluster.grace_of(self)
            self._enter("PreStop")
        # A container that does not run has no hook.
        if self.stage == "PreStop" and (not self.runs(now) or sidecar.pre_stop()):
            self._enter("Stopping", self.cluster.delay(0, self.revision.drain.stop_seconds))
        if self.stage == "Stopping" and now >= self._stage_ends:
            self._stop_container()
            sidecar.engine_stopped = True
            self._enter("Holding", self.revision.gpu.release.timeout_seconds + HOLD_MARGIN_SECONDS)
        held = sidecar.intent.hold and sidecar.operator_is_around and now < self._stage_ends
        if (self.stage == "Holding" and not held) or now >= self._killed_at:
            self.end()
            self._report_end()

    def _report(self, now):
        body, runs = self.body, self.runs(now)
        containers_ready = runs and self.sidecar.ready()
        ready = containers_ready and holds(body, names.GATE)
        news = (containers_ready, ready, runs, self._restarts)
        if body is None or news == self._reported:
            return
        self._reported = news
        status = {"phase": "Running", "podIP": self.ip}
        # Container statuses freeze while a pod terminates.
        if self.stage == "Running":
            status["containerStatuses"] = [self._container_status(runs)]
        conditions = [condition("ContainersReady", containers_ready), condition("Ready", ready)]
        self.cluster.api.set_conditions(self.name, conditions, **status)

    def _container_status(self, runs):
        status = {"name": names.ENGINE_CONTAINER, "restartCount": self._restarts}
        if self.revision.engine.image == MISSING_IMAGE:
            return status | {"state": {"waiting": {"reason": "ImagePullBackOff"}}}
        last = {"terminated": {"exitCode": 1, "message": self._last_words}}
        return status | {
            "containerID": self.uid,
            "state": {"running": {}} if runs else {"waiting": {"reason": "CrashLoopBackOff"}},
            "lastState": last if self._restarts else {},
        }

    def _report_end(self):
        api = self.cluster.api
        if self.body and self._reported != "Ended":
            self._reported = "Ended"
            not_ready = [condition("ContainersReady", False), condition("Ready", False)]
            api.set_conditions(self.name, not_ready, phase="Failed", reason="Terminated")
        if self.body and is_deleted(self.body):
            api.delete(PODS, self.name, force=True)


def condition(kind, true, **more):
    return {"type": kind, "status": str(bool(true)), **more}
