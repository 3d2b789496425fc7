"""What has served and is still asked for is brought back in time, if it can be."""

from llmscaler.state.parse import progress_of
from tests.simulation.api_server import is_deleted
from tests.simulation.capacity import desired, is_sound, room_in
from tests.simulation.clock import NEVER
from tests.simulation.cluster import NOTICES_LOSS_AFTER

# Until a lost pod has a successor, and beyond an engine's start until more ranks serve.
REPLACED_WITHIN = 20
SERVES_WITHIN = 120
# Until a pod that its kubelet is ending is out of the Service.
LEAVES_WITHIN = 10
SHORT_STEP, LONG_STEP = 4, 16
FIRST_BACK_OFF, LONGEST_BACK_OFF = 10, 300


class Repair:
    """Its clocks run only while nothing but the operator is in the way."""

    def __init__(self, cluster, capacity, fail):
        self._cluster, self._capacity, self._fail = cluster, capacity, fail
        self._pods = self._serving = 0
        self.restart()

    def restart(self):
        self._without_pods = self._without_ranks = self._still_in_service = 0

    @property
    def longest_step(self):
        """The operator acts once in a step, so a long one would be counted against it."""
        return SHORT_STEP if self._without_pods else LONG_STEP if self._without_ranks else NEVER

    def step(self, seconds):
        """`seconds` is 0 while a link of the operator is at fault."""
        capacity = self._capacity
        if capacity.spec is None:
            return self.restart()
        self._watch_shutdowns(seconds)
        due = self.due(capacity.within_room(capacity.served))
        pods, serving = self._ranks_in_pods(), self.serving()
        if pods > self._pods or pods >= due:
            self._without_pods = 0
        if serving > self._serving or serving >= due:
            self._without_ranks = 0
        self._pods, self._serving = pods, serving
        if serving >= due or self.lacks_room() or self._is_held_up():
            return None
        # The first step may have been a long one, with the loss at its end.
        self._without_pods += min(seconds, SHORT_STEP) * (pods < due)
        self._without_ranks += min(seconds, LONG_STEP)
        if self._without_pods > REPLACED_WITHIN + self._back_off():
            self._fail(f"pods that can run have room for {pods} ranks, and {due} are due")
        start = self._cluster.history.start_seconds
        if self._without_ranks > start + SERVES_WITHIN + self._back_off():
            self._fail(f"{serving} ranks serve, and {due} are due")
        return None

    def due(self, reference):
        capacity = self._capacity
        pods = (pod for pod in self._cluster.pods.values() if pod.gpus)
        is_rolling = any(map(capacity.is_outdated, pods)) or capacity.spec_is_bad
        return capacity.floor(reference) if is_rolling else min(reference, desired(capacity.spec))

    def serving(self):
        engines = self._capacity.engines
        return sum(len(pod.engine.ranks) for pod in engines if is_sound(pod) and pod.is_endpoint)

    def lacks_room(self):
        """A pod that could run waits for GPUs, and none that cannot is keeping them from it."""
        cluster = self._cluster
        if cluster.checks.gangs.may_pause:
            return True
        pods = [pod for pod in cluster.pods.values() if pod.revision.gpus_per_pod]
        useless = [pod for pod in pods if pod.is_plainly_bad and not is_deleted(pod.body)]
        refused = cluster.refused
        if refused and refused.can_run and not useless:
            return cluster.quota_used + refused.revision.gpus_per_pod > cluster.quota
        waits = any(pod.stage == "Pending" and pod.can_run for pod in pods)
        return waits and not any(pod.gpus for pod in useless)

    def size_is_barred(self):
        """Where a resize has been refused or has failed, the engine stays as large as it is."""
        resizes = (pod.sidecar.resize for pod in self._capacity.engines if pod.sidecar)
        failed_twice = max(self._cluster.failed_resizes.values(), default=0) >= 2
        return failed_twice or any(each and each.phase == "Refused" for each in resizes)

    def _watch_shutdowns(self, seconds):
        ending = (
            pod for pod in self._capacity.engines if pod.sidecar and pod.machine.off_at < NEVER
        )
        if not (pod := next((each for each in ending if each.is_endpoint), None)):
            self._still_in_service = 0
        else:
            self._still_in_service += min(seconds, SHORT_STEP)
            if self._still_in_service > LEAVES_WITHIN:
                self._fail(f"{pod.name} is still in the Service, though its node shuts down")

    def _ranks_in_pods(self):
        def lives(pod):
            body = pod.body
            going = pod.stage not in ("Pending", "Starting", "Running") or is_deleted(body)
            return not going and pod.can_run and not progress_of(body).leaving_since

        pods = (pod for pod in self._cluster.pods.values() if pod.owner == self._capacity.uid)
        return room_in(
            [p for p in pods if lives(p) and (not p.follows or (p.leader and lives(p.leader)))]
        )

    def _is_held_up(self):
        cluster, now = self._cluster, self._cluster.clock.seconds
        for machine in cluster.machines.values():
            vanished = machine.lost_at and machine.off_at == NEVER
            unnoticed = vanished and now - machine.lost_at < NOTICES_LOSS_AFTER
            if unnoticed or any(gpu.leftovers and gpu.pod for gpu in machine.gpus):
                return True
        for pod in self._capacity.engines:
            frozen_at = pod.engine.frozen_at
            if frozen_at and now - frozen_at < pod.revision.health.unresponsive_seconds:
                return True
        return self.size_is_barred()

    def _back_off(self):
        failures = self._cluster.failures
        return min(FIRST_BACK_OFF * 2 ** (failures - 2), LONGEST_BACK_OFF) if failures > 1 else 0
