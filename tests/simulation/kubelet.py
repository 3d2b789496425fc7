"""A pod as it really is, and what its kubelet reports of it."""

from llmscaler.api import names
from llmscaler.api.spec import Revision
from llmscaler.state.parse import progress_of
from tests.simulation.api_server import PODS, holds, is_deleted
from tests.simulation.clock import NEVER
from tests.simulation.engines import RESTART_SECONDS, Engine, Gang
from tests.simulation.sidecars import Follower, Front, Leader

# Images of revisions that can never serve. The last asks for more memory than any node has.
MISSING_IMAGE, CRASHING_IMAGE, HUGE_IMAGE = BAD_IMAGES = ("missing", "crashing", "huge")
LONGEST_RESTART_SECONDS = 300
SHUTDOWN = {
    "reason": "Terminated",
    "message": "Pod was terminated in response to imminent node shutdown.",
}
PRESSURE = {"reason": "Evicted", "message": "The node was low on resource: memory."}


class Pod:
    def __init__(self, cluster, body):
        metadata = body["metadata"]
        self.cluster, self.manifest = cluster, body
        self.created_at = cluster.clock.seconds
        self.name, self.uid = metadata["name"], None
        self.owner = metadata["ownerReferences"][0]["uid"]
        self.revision = Revision.model_validate_json(
            metadata["annotations"][names.REVISION_ANNOTATION]
        )
        role = metadata["labels"].get(names.ROLE_LABEL, "activator")
        self.in_gang = self.revision.nodes > 1
        self.engine = (Gang if self.in_gang else Engine)(self) if role == "leader" else None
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
        # When a fault last kept it from serving, and when it last took requests.
        self.faulted_at = self.accepted_at = -NEVER
        self.in_service_at = -NEVER
        # Since when it has been out of the Service or told to stop.
        self.leaving_at = None
        # The least `drain.timeoutSeconds` that it has had since then.
        self.drain_seconds = NEVER
        # A fault has cut its time short, or has taken it from the operator.
        self.doomed = False
        self._killed_at, self._ending = NEVER, {}
        self._restarts, self._last_words = 0, ""
        self._reported = None
        self._awaits_leader_ip, self._unseen = self.in_gang, False

    @property
    def body(self):
        return self.cluster.api.find(PODS, self.name)

    @property
    def leader_ip(self):
        annotations = (self.body or self.manifest)["metadata"]["annotations"]
        return annotations.get(names.LEADER_IP_ANNOTATION, "")

    @property
    def can_run(self):
        return self.revision.engine.image not in BAD_IMAGES

    @property
    def is_plainly_bad(self):
        """One that will crash cannot be told from a good one while it loads, until it has twice."""
        leader = self.leader or self
        is_loading = leader.engine and leader.engine.ranks and leader._restarts < 2
        return not self.can_run and not is_loading

    @property
    def is_endpoint(self):
        body = self.body
        return holds(body, "Ready") and names.SERVICE_LABEL in body["metadata"]["labels"]

    @property
    def accepts(self):
        """Whether a request that is sent to it gets in."""
        sidecar = self.sidecar
        works = sidecar is not None and sidecar.serving and (not self.engine or self.engine.serving)
        return works and not sidecar.let_go

    @property
    def is_in_trouble(self):
        """It has found no room, or has failed to start."""
        if self.stage == "Pending":
            return "status" in (self.body or {})
        return not self.accepts and bool(self._restarts or not self.can_run)

    @property
    def is_balanced_to(self):
        """By a load balancer that lags behind the Service."""
        lag = self.cluster.history.deregistration_seconds
        return self.cluster.clock.seconds < self.in_service_at + lag

    def suffer(self):
        """A fault has struck it, and with it the engine whose rank it holds."""
        self.faulted_at = self.cluster.clock.seconds
        if self.leader and self.leader.engine.holds_rank(self):
            self.leader.suffer()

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
        told_to_stop = deleted or (self.machine and self.machine.off_at < NEVER)
        if told_to_stop and self.stage in ("Pending", "Starting"):
            return self.end(**({} if deleted else SHUTDOWN))
        if self.stage == "Starting" and now >= self._stage_ends:
            self._start(now)
        if self._awaits_leader_ip and self.stage == "Running" and self.leader_ip:
            self._awaits_leader_ip = False
            # Then only its final status shows that the container ran.
            self._unseen = bool(told_to_stop)
            self._run_container(now)
        if self.sidecar:
            if self.engine:
                self.engine.step(now)
            self._note_drain_seconds()
            if self._is_ailing():
                self.suffer()
            self.sidecar.step()
            if told_to_stop:
                self._terminate(now)
            if self.accepts:
                self.accepted_at = now
        return self._report(now) if self.sidecar else None

    def crash(self, last_words):
        """Its engine's container exits, and is started again unless the pod is on its way out."""
        self._stop_container()
        self.cluster.failures += self.in_gang
        if self.stage == "Running":
            wait = RESTART_SECONDS * 2 ** (0 if self.can_run else self._restarts)
            self.runs_from = self.cluster.clock.seconds + min(wait, LONGEST_RESTART_SECONDS)
            self._restarts, self._last_words = self._restarts + 1, last_words

    def end(self, **why):
        self._ending = why or self._ending
        self._stop_container()
        for gpu in self.gpus:
            gpu.pod = None if gpu.pod is self else gpu.pod
        self.sidecar = None
        self._enter("Ended")

    def _note_drain_seconds(self):
        sent = progress_of(self.body).intent.settings if self.body else None
        self.drain_seconds = min(
            self.drain_seconds if self.leaving_at else NEVER,
            self.sidecar.config.drain.timeout_seconds,
            (sent or self.revision).drain.timeout_seconds,
        )

    def _is_ailing(self):
        engine = self.engine
        stuck = engine and (engine.frozen_at is not None or self.sidecar.wedged)
        return stuck or self.doomed

    def _enter(self, stage, seconds=NEVER):
        self.stage, self._stage_ends = stage, self.cluster.clock.seconds + seconds
        self.cluster.note(f"{self.name} is {stage}")

    def _start(self, now):
        self.ip = self.cluster.take_address()
        self.sidecar = (Leader if self.engine else Follower if self.follows else Front)(self)
        if not self._awaits_leader_ip:
            self._run_container(now)
        self._enter("Running")

    def _run_container(self, now):
        self.runs_from = NEVER if self.revision.engine.image == MISSING_IMAGE else now

    def _stop_container(self):
        self.runs_from = NEVER
        if self.sidecar:
            self.cluster.clients.cut(self.sidecar)
        if engine := (self.leader or self).engine:
            engine.lose(self)

    def _terminate(self, now):
        sidecar = self.sidecar
        if self.stage == "Running":
            self._killed_at = now + self.cluster.grace_of(self)
            self._ending = {} if is_deleted(self.body) else SHUTDOWN
            self._enter("PreStop")
        if self.stage == "PreStop":
            holds_rank = self.leader and self.leader.engine.holds_rank(self)
            for pod in (self, self.leader) if holds_rank else (self,):
                pod.leaving_at = pod.leaving_at or now
        # A container that does not run has no hook.
        if self.stage == "PreStop" and (not self.runs(now) or sidecar.pre_stop()):
            self._enter("Stopping", self.cluster.delay(0, sidecar.config.drain.stop_seconds))
        if self.stage == "Stopping" and now >= self._stage_ends:
            self._stop_container()
            sidecar.engine_stopped = True
            self._enter("Holding", sidecar.config.hold_seconds)
        held = sidecar.intent.hold and sidecar.operator.is_around and now < self._stage_ends
        if (self.stage == "Holding" and not held) or now >= min(
            self._killed_at, self.machine.off_at
        ):
            self.end()
            self._report_end()

    def _report(self, now):
        body, runs = self.body, self.runs(now)
        containers_ready = runs and self.sidecar.duty.ready()
        ready = containers_ready and holds(body, names.GATE)
        news = (containers_ready, ready, runs, min(self._restarts, 2), self._awaits_leader_ip)
        # Of a pod that it ends by itself, the kubelet says nothing until that is done.
        if body is None or news == self._reported or self._ending:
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
        if self._awaits_leader_ip:
            return status | {"state": {"waiting": {"reason": "PodInitializing"}}}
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
            final = {"containerStatuses": [self._container_status(True)]} if self._unseen else {}
            api.set_conditions(self.name, not_ready, phase="Failed", **self._ending, **final)
        if self.body and is_deleted(self.body):
            api.delete(PODS, self.name, grace=0)


def condition(kind, true, **more):
    return {"type": kind, "status": str(bool(true)), **more}
