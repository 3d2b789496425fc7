"""Keeps each deployment's pods on its routers' lists. Each pod of a router keeps its own."""

import asyncio
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from http import HTTPStatus

import httpx

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.router import Router
from llmscaler.controller.sources import routers
from llmscaler.kube import kinds
from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.store import Key
from llmscaler.routers import ROUTERS
from llmscaler.routers.endpoint import Endpoint
from llmscaler.routers.sync import RouterProcess
from llmscaler.state.world import DesiredMembers, RouterView


class NoRouterError(Exception):
    """The Service leads to no pod that could be given members."""


@dataclass(frozen=True)
class RouterPod:
    name: str
    uid: str
    address: str


async def find(kube: Kube, namespace: str, router: Router) -> list[RouterPod]:
    """Not by endpoints: anyone's address can be put there, and an empty router is not Ready."""
    try:
        spec = (await kube.get(kinds.SERVICES, namespace, router.service))["spec"]
    except KubeError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            raise NoRouterError("does not exist") from None
        raise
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


INTERVAL_SECONDS = 2.0


@dataclass
class _Link:
    # What all deployments want on this router.
    claimed: Callable[[], Set[str]]
    roster: DesiredMembers | None = None
    # None until the router's pods have been looked for.
    processes: dict[RouterPod, RouterProcess] | None = None
    # Whether the last look for them got an answer.
    current: bool = False
    problem: str | None = None
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] = field(init=False)

    def members(self) -> tuple[Set[str], Set[str]]:
        assert self.roster
        wanted, unwanted = self.roster.wanted, self.roster.unwanted
        # The address of a pod that has ended may be another deployment's member by now.
        return wanted, (unwanted - self.claimed()) if unwanted else unwanted

    def view(self) -> RouterView:
        """Made on demand, so it never lags behind a request that has been sent."""
        if self.roster is None:
            return RouterView()
        if self.processes is None:
            return RouterView(self.roster, isolated=self.roster.isolated, problem=self.problem)
        wanted, unwanted = self.members()
        ours = _union([wanted, unwanted])
        ledgers = [process.ledger for process in self.processes.values()]
        problems = (
            f"pod {pod.name} {process.problem}"
            for pod, process in self.processes.items()
            if process.problem
        )
        return RouterView(
            self.roster,
            known=self.current and all(process.known for process in self.processes.values()),
            listed=ours & _union(each.listed for each in ledgers),
            in_use=ours & _union(each.in_use for each in ledgers),
            missing=_union(wanted - each.usable for each in ledgers),
            isolated=ours & _union(each.isolated for each in ledgers),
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

    def follow(self, key: Key, routers: Iterable[Router]) -> dict[Router, RouterView]:
        """Follow exactly these. None is contacted before it has been given a roster."""
        named = dict.fromkeys(routers)
        links = self._links.pop(key, {})
        for router in links.keys() - named.keys():
            links.pop(router).task.cancel()
        for router in named.keys() - links.keys():
            link = links[router] = _Link(partial(self._claimed, key, router))
            link.task = self._tasks.create_task(self._keep_reconciling(key, router, link))
        if links:
            self._links[key] = links
        return {
            each: replace(links[each].view(), removal_is_final=ROUTERS[each.type].removal_is_final)
            for each in named
        }

    def set_members(self, key: Key, router: Router, roster: DesiredMembers) -> None:
        link = self._links[key][router]
        if roster != link.roster:
            link.roster = roster
            link.wake.set()

    def _claimed(self, key: Key, router: Router) -> frozenset[str]:
        namespace, _ = key
        links = (each.get(router) for (where, _), each in self._links.items() if where == namespace)
        return _union(link.roster.wanted for link in links if link and link.roster)

    async def _keep_reconciling(self, key: Key, router: Router, link: _Link) -> None:
        await link.wake.wait()
        reported = None
        while True:
            link.wake.clear()
            await self._find_processes(key, router, link)
            # An address from an earlier look may be another pod's by now.
            if link.current and link.processes:
                await asyncio.gather(
                    *(process.reconcile(link.members) for process in link.processes.values())
                )
            if (view := link.view()) != reported:
                reported = view
                self._on_change(key)
            with suppress(TimeoutError):
                async with asyncio.timeout(INTERVAL_SECONDS):
                    await link.wake.wait()

    async def _find_processes(self, key: Key, router: Router, link: _Link) -> None:
        namespace, _ = key
        try:
            pods, link.problem = await routers.find(self._kube, namespace, router), None
        except NoRouterError as error:
            pods, link.problem = [], f"the Service {router.service} {error}"
        except KubeError as error:
            link.current, link.problem = False, f"its pods cannot be found: {error}"
            return
        assert link.roster
        api, isolated, before = ROUTERS[router.type], link.roster.isolated, link.processes or {}
        link.current, is_first_look = True, link.processes is None
        link.processes = {
            pod: before.get(pod)
            or RouterProcess(api, Endpoint(self._client, pod.address), router.role, isolated)
            for pod in pods
        }
        # The operator before this one may have been adding any of them.
        for process in link.processes.values() if is_first_look else ():
            process.expect(_union(link.members()))


def _union(sets: Iterable[Set[str]]) -> frozenset[str]:
    return frozenset().union(*sets)
