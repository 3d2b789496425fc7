"""What the operator had heard as it planned. It is not blamed for what had not reached it."""

from llmscaler.api import names
from llmscaler.state.parse import progress_of, revision_of
from tests.simulation.api_server import holds, is_deleted
from tests.simulation.cluster import KEY
from tests.simulation.traffic import address_of


class View:
    def __init__(self, operator):
        self.deployment = operator.cache.deployments.get(KEY)
        self.bodies = {each["metadata"]["name"]: each for each in operator.cache.pods.group(KEY)}
        self.states = {
            name: operator.sidecars.state(KEY, body["metadata"]["uid"])
            for name, body in self.bodies.items()
        }

    def has_as_isolated(self, pod):
        """The router may have dropped it since it was last read."""
        routers = (self.deployment or {}).get("status", {}).get("routers", [])
        return any(address_of(pod) in each.get("isolated", []) for each in routers)

    def ranks_of(self, name):
        """That serve. An activator counts as one."""
        body, state = self.bodies.get(name), self.states.get(name)
        if is_deleted(body) or not holds(body, "Ready"):
            return 0
        if state and (not state.serving or state.unresponsive or state.terminating):
            return 0
        if state and state.placement:
            return state.placement.size
        if revision_of(body).nodes > 1:
            return 1
        members = (
            each
            for each in self.bodies.values()
            if each["metadata"]["labels"].get(names.ENGINE_LABEL) == name or each is body
        )
        return sum(progress_of(each).ranks or 1 for each in members if holds(each, names.GATE))
