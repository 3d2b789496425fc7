"""Keeps each deployment's pods on its routers' lists. Each pod of a router keeps its own."""

import asyncio
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import httpx

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.router import Router
from llmscaler.kube import kinds
from llmscaler.kube.client import Kube, KubeError, or_none
from llmscaler.kube.store import Key
from llmscaler.routers import ROUTERS
from llmscaler.routers.endpoint import Endpoint
from llmscaler.routers.sync import RouterSync
from llmscaler.state.world import DesiredMembers, RouterView

INTERVAL_SECONDS = 2.0


class NoRouterError(Exception):
    """The Service leads to no pod that could be given members."""


@dataclass(frozen=True)
class RouterPod:
    name: str
    uid: str
    address: str


async def find_pods(kube: Kube, namespace: str, router: Router) -> list[RouterPod]:
    """Not by endpoints: anyone's address can be put there, and an empty router is not Ready."""
    if (service := await or_none(kube.get(kinds.SERVICES, namespace, router.service))) is None:
        raise NoRouterError("does not exist")
    spec = service["spec"]
    if spec.get("type") == "ExternalName":
        raise NoRouterError("is an ExternalName, but must select the router's pods")
    if not spec.get("selector"):
        raise NoRouterError("has no selector, but must select the router's pods")
    target = _target_port(spec.get("ports", []), router.port)
    selector = ",".join(f"{label}={value}" for label, value in spec["selector"].items())
    pods, _ = await kube.list(kinds.ANY_PODS, namespace, selector)
    running = [
        pod for pod in pods if pod["status"].get("phase") == "Running" and "podIP" in pod["status"]
    ]
    if not running:
        raise NoRouterError("selects no running pod")
    found = [
        RouterPod(
            pod["metadata"]["name"],
            pod["metadata"]["uid"],
            names.host_port(pod["status"]["podIP"], port),
        )
        for pod in running
        if (port := _port_of(pod, target))
    ]
    if not found:
        raise NoRouterError(f"selects no running pod with a port named {target}")
    return found


def _target_port(ports: list[Json], wanted: int | None) -> int | str:
    matching = [
        each for each in ports if each["protocol"] == "TCP" and wanted in (None, each["port"])
    ]
    if not matching:
        raise NoRouterError(f"has no TCP port {wanted or ''}".strip())
    if len(matching) > 1:
        raise NoRouterError("has several ports: set the router's port")
    target: int | str = matching[0]["targetPort"]
    return target


def _port_of(pod: Json, target: int | str) -> int | None:
    if isinstance(target, int):
        return target
    containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
    ports = (port for container in containers for port in container.get("ports", []))
    return next((port["containerPort"] for port in ports if port.get("name") == target), None)


@dataclass
class _Link:
    # What all deployments want on this router.
    claimed: Callable[[], Set[str]]
    desired: DesiredMembers | None = None
    # None until the router's pods have been looked for.
    syncs: dict[RouterPod, RouterSync] | None = None
    # Whether the last look for them got an answer.
    current: bool = False
    problem: str | None = None
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] = field(init=False)

    def members(self) -> tuple[Set[str], Set[str]]:
        assert self.desired
        wanted, unwanted = self.desired.wanted, self.desired.unwanted
        # The address of a pod that has ended may be another deployment's member by now.
        return wanted, (unwanted - self.claimed()) if unwanted else unwanted

    def view(self) -> RouterView:
        """Made on demand, so it never lags behind a request that has been sent."""
        if self.desired is None:
            return RouterView()
        if self.syncs is None:
            return RouterView(self.desired, isolated=self.desired.isolated, problem=self.problem)
        wanted, unwanted = self.members()
        ours = _union([wanted, unwanted])
        states = [sync.state for sync in self.syncs.values()]
        problems = (
            f"pod {pod.name} {sync.problem}" for pod, sync in self.syncs.items() if sync.problem
        )
        return RouterView(
            self.desired,
            known=self.current and all(sync.known for sync in self.syncs.values()),
            listed=ours & _union(each.listed for each in states),
            in_use=ours & _union(each.in_use for each in states),
            missing=_union(wanted - each.usable for each in states),
            isolated=ours & _union(each.isolated for each in states),
            problem=self.problem or next(problems, None),
        )


class Routers:
    def __init__(
        self,
        kube: Kube,
        client: httpx.AsyncClient,
        tasks: asyncio.TaskGroup,
        on_change: Callable[[Key], None],
    ) -> None:
        self._kube = kube
        self._client = client
        self._tasks = tasks
        self._on_change = on_change
        self._links: dict[Key, dict[Router, _Link]] = {}

    def views(self, key: Key, routers: Iterable[Router]) -> dict[Router, RouterView]:
        links = self._links.get(key, {})
        return {
            router: replace(
                links[router].view() if router in links else RouterView(),
                removal_is_final=ROUTERS[router.type].removal_is_final,
            )
            for router in routers
        }

    def follow(self, key: Key, routers: Set[Router]) -> None:
        """Follow exactly these. None is contacted before `set_members` is called for it."""
        links = self._links.pop(key, {})
        for router in links.keys() - routers:
            links.pop(router).task.cancel()
        for router in routers - links.keys():
            link = links[router] = _Link(partial(self._claimed, key, router))
            link.task = self._tasks.create_task(self._keep_syncing(key, router, link))
        if links:
            self._links[key] = links

    def set_members(self, key: Key, router: Router, desired: DesiredMembers) -> None:
        link = self._links[key][router]
        if desired != link.desired:
            link.desired = desired
            link.wake.set()

    def _claimed(self, key: Key, router: Router) -> frozenset[str]:
        namespace, _ = key
        links = (each.get(router) for (where, _), each in self._links.items() if where == namespace)
        return _union(link.desired.wanted for link in links if link and link.desired)

    async def _keep_syncing(self, key: Key, router: Router, link: _Link) -> None:
        await link.wake.wait()
        reported = None
        while True:
            link.wake.clear()
            await self._discover_pods(key, router, link)
            # An address from an earlier look may be another pod's by now.
            if link.current and link.syncs:
                await asyncio.gather(
                    *(sync.reconcile(link.members) for sync in link.syncs.values())
                )
            if (view := link.view()) != reported:
                reported = view
                self._on_change(key)
            with suppress(TimeoutError):
                async with asyncio.timeout(INTERVAL_SECONDS):
                    await link.wake.wait()

    async def _discover_pods(self, key: Key, router: Router, link: _Link) -> None:
        try:
            pods, link.problem = await find_pods(self._kube, key[0], router), None
        except NoRouterError as error:
            pods, link.problem = [], f"the Service {router.service} {error}"
        except KubeError as error:
            link.current, link.problem = False, f"its pods cannot be found: {error}"
            return
        assert link.desired
        api, isolated, before = ROUTERS[router.type], link.desired.isolated, link.syncs or {}
        link.current, is_first_look = True, link.syncs is None
        link.syncs = {
            pod: before.get(pod)
            or RouterSync(api, Endpoint(self._client, pod.address), router.role, isolated)
            for pod in pods
        }
        # The operator before this one may have been adding any of them.
        for sync in link.syncs.values() if is_first_look else ():
            sync.expect(_union(link.members()))


def _union(sets: Iterable[Set[str]]) -> frozenset[str]:
    return frozenset().union(*sets)
