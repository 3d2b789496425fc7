"""New pods never bring a replicated deployment past `replicas` plus `maxSurge` for long."""

from llmscaler.state.parse import progress_of
from tests.simulation.api_server import is_deleted

# Those that new ones displace are told to leave within this time.
GIVE_WAY_WITHIN = 12


class Surge:
    def __init__(self, capacity, fail):
        self._capacity, self._fail = capacity, fail
        self._seconds_over = None

    def created(self):
        if self._seconds_over is None and self._excess():
            self._seconds_over = 0

    def step(self, seconds):
        if self._seconds_over is None:
            return
        excess = self._excess()
        self._seconds_over = self._seconds_over + seconds if excess else None
        if excess and self._seconds_over > GIVE_WAY_WITHIN:
            self._fail(f"{excess} engines run beyond the surge")

    def _excess(self):
        """How many engines an elastic size takes is the planner's choice."""
        capacity, spec = self._capacity, self._capacity.spec
        if spec is None or spec.elastic or capacity.stands_still:
            return 0
        living = [
            pod
            for pod in capacity.engines
            if not (pod.revision.elastic or pod.stage == "Ended" or is_deleted(pod.body))
            and not progress_of(pod.body).leaving_since
        ]
        # Only by trying can the operator learn which of two revisions fits.
        both_try = any(pod.stage == "Pending" for pod in living) and not any(
            pod.is_endpoint for pod in living
        )
        return max(len(living) - spec.replicas - max(spec.rollout.max_surge, both_try), 0)
