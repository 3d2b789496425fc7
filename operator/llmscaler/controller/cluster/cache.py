"""The operator's view of the cluster, and which deployment each change concerns."""

import asyncio
import logging
from collections.abc import Callable, Hashable

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.kube import kinds
from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.kinds import Kind
from llmscaler.kube.objects import deployment_of, is_ready, target_of
from llmscaler.kube.outage import OutageMonitor
from llmscaler.kube.store import Key, Store, key_of
from llmscaler.state import leak_annotation

log = logging.getLogger(__name__)

RELIST_SECONDS = 30
FIRST_RETRY_SECONDS = 1
# Parsing this many pods at once takes about 50 MiB.
MOST_IN_ONE_PAGE = 500
# With many resources this stretches the period, which bounds the cost of lists and of idle plans.
WAKE_STEP_SECONDS = 0.1


class Cache:
    def __init__(self, own_namespace: str, watched_namespace: str | None = None) -> None:
        self.on_change: Callable[[Key], None] = lambda key: None
        self.on_pod_update: Callable[[Key, Json, Json], None] = lambda key, old, new: None
        self.watched_namespace = watched_namespace
        self._own_namespace = own_namespace
        self.outage = OutageMonitor()
        # Deployments with a pod that we may have made, or taken out of the Service, unanswered.
        self.expectations: set[Key] = set()
        # Of deployments that are reconciled: pods that left the watch, perhaps by an edited label.
        self.vanished: dict[Key, set[str]] = {}
        self.deployments = Store()
        self.revisions = Store(deployment_of)
        self.pods = Store(self._group_of_pod, _trim_pod)
        self.services = Store()
        self.pdbs = Store(_parent_key)
        self.network_policies = Store()
        self.nodes = Store(leak_annotation.has_leaks, _trim_node)
        self.hpas = Store(target_of)
        self.stores = {
            kinds.LLM_DEPLOYMENTS: self.deployments,
            kinds.PODS: self.pods,
            kinds.REVISIONS: self.revisions,
            kinds.SERVICES: self.services,
            kinds.PDBS: self.pdbs,
            kinds.NETWORK_POLICIES: self.network_policies,
            kinds.NODES: self.nodes,
            kinds.HPAS: self.hpas,
        }
        for store in (self.deployments, self.services, self.pdbs, self.network_policies):
            store.on_change = self._named_object_changed
        self.revisions.on_change = self._revision_changed
        self.pods.on_change = self._pod_changed
        self.nodes.on_change = self._node_changed
        self.hpas.on_change = self._hpa_changed

    def known(self) -> set[Key]:
        """Includes deployments that are gone but whose pods are not."""
        of_pods = {key for pod in self.pods.all() if (key := deployment_of(pod))}
        return of_pods | set(map(key_of, self.deployments.all())) | set(self.vanished)

    def store_of(self, kind: Kind) -> Store:
        return self.pdbs if kind == kinds.BALANCER_PDBS else self.stores[kind]

    def node(self, name: str) -> Json | None:
        return self.nodes.get(("", name))

    def node_agent(self, node: str) -> Json | None:
        agents = self.pods.group(_agents_on(node))
        return max(agents, key=is_ready, default=None)

    def node_agents(self) -> list[Json]:
        return list(filter(self._is_agent, self.pods.all()))

    def tainted_nodes(self) -> list[Json]:
        return self.nodes.group(True)

    def wake_node(self, node: str) -> None:
        pods = (pod for pod in self.pods.all() if pod["spec"].get("nodeName") == node)
        for key in {key for pod in pods if (key := deployment_of(pod))}:
            self.on_change(key)

    async def satisfy_expectations(self, kube: Kube, key: Key) -> bool:
        """Relists after such a write. Until then, a plan could make or remove a second pod."""
        if key in self.expectations:
            try:
                pods, _ = await kube.list(kinds.PODS, key[0], f"{names.DEPLOYMENT_LABEL}={key[1]}")
            except KubeError:
                return False
            for pod in pods:
                self.pods.put(pod)
            self.expectations.remove(key)
        return True

    def sources(self, kind: Kind) -> list[tuple[Kind, str | None]]:
        """What feeds a kind's store, and from which namespace. None is the whole cluster."""
        watched = None if kind == kinds.NODES else self.watched_namespace
        if kind == kinds.PODS and watched not in (None, self._own_namespace):
            return [(kind, watched), (kinds.AGENT_PODS, self._own_namespace)]
        return [(kind, watched)]

    async def keep_relisting(self, kube: Kube) -> None:
        await self.relist(kube)
        while True:
            await asyncio.gather(self._resync(), asyncio.sleep(RELIST_SECONDS))
            await self.relist(kube, may_lag=True)

    async def relist(self, kube: Kube, *, may_lag: bool = False) -> None:
        """Returns once the cache is complete."""
        await asyncio.gather(*(self._relist(kube, kind, may_lag) for kind in self.stores))

    async def _relist(self, kube: Kube, kind: Kind, may_lag: bool) -> None:
        store, pause = self.stores[kind], FIRST_RETRY_SECONDS
        from_cache = may_lag and len(store.all()) <= MOST_IN_ONE_PAGE
        while True:
            try:
                lists = [
                    await kube.list(*source, compact=store.compact, from_cache=from_cache)
                    for source in self.sources(kind)
                ]
                break
            except KubeError as error:
                log.warning("cannot list %s: %s", kind.plural, error)
                await asyncio.sleep(max(pause, error.retry_after))
                pause = min(2 * pause, RELIST_SECONDS)
        items = [item for listed, _ in lists for item in listed]
        store.correct(items, min(version for _, version in lists))

    async def _resync(self) -> None:
        """All at once, they would keep a real change waiting at the back of the queue."""
        for key in self.known():
            self.on_change(key)
            await asyncio.sleep(WAKE_STEP_SECONDS)

    def _group_of_pod(self, pod: Json) -> Hashable:
        return (
            _agents_on(pod["spec"].get("nodeName")) if self._is_agent(pod) else deployment_of(pod)
        )

    def _is_agent(self, pod: Json) -> bool:
        # Anyone can label a pod, but not in the operator's namespace.
        metadata = pod["metadata"]
        component = metadata.get("labels", {}).get(names.COMPONENT_LABEL)
        return bool(component == "node-agent" and metadata["namespace"] == self._own_namespace)

    def _named_object_changed(self, old: Json | None, new: Json | None) -> None:
        if body := new or old:
            self.on_change(_parent_key(body))

    def _revision_changed(self, old: Json | None, new: Json | None) -> None:
        if (body := new or old) and (key := deployment_of(body)):
            self.on_change(key)

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        if old and not new and (key := deployment_of(old)) in self.vanished:
            metadata = old["metadata"]
            if "deletionTimestamp" not in metadata or metadata.get("finalizers"):
                self.vanished[key].add(metadata["name"])
        if old and new and (key := deployment_of(new)):
            self.on_pod_update(key, old, new)
        for pod in filter(None, (old, new)):
            if self._is_agent(pod) and (node := pod["spec"].get("nodeName")):
                self.wake_node(node)
            elif key := deployment_of(pod):
                self.on_change(key)

    def _hpa_changed(self, old: Json | None, new: Json | None) -> None:
        for hpa in filter(None, (old, new)):
            if key := target_of(hpa):
                self.on_change(key)

    def _node_changed(self, old: Json | None, new: Json | None) -> None:
        def essence(node: Json) -> object:
            return node["spec"], node["metadata"].get("annotations", {}).get(names.LEAKS_ANNOTATION)

        if old and (new is None or essence(new) != essence(old)):
            self.wake_node(old["metadata"]["name"])


def _parent_key(body: Json) -> Key:
    namespace, name = key_of(body)
    return namespace, name.removesuffix(kinds.CHILDREN[kinds.BALANCER_PDBS])


def _trim_pod(pod: Json) -> None:
    """Pods are only ever patched, and a follower takes no more than this from its leader."""
    spec = pod["spec"]
    spec.pop("volumes", None)
    for container in spec.get("initContainers", []) + spec.get("containers", []):
        words = container.get("command", []) + container.get("args", [])
        for field in container.keys() - {"name", "image", "env"}:
            del container[field]
        # These tell whether its last words may be quoted.
        if with_variables := [word for word in words if "$(" in word]:
            container["args"] = with_variables


def _trim_node(node: Json) -> None:
    # It changes all the time, and we read none of it.
    node.pop("status", None)


def _agents_on(node: str | None) -> Hashable:
    return ("node-agent", "on", node)
