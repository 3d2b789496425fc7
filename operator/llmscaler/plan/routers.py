"""Outside routers: who belongs in each, and what that means for a pod."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from llmscaler.api import names
from llmscaler.api.router import Router
from llmscaler.api.spec import Spec
from llmscaler.api.status import RouterStatus
from llmscaler.plan.actions import SetMembers
from llmscaler.state.world import DesiredMembers, LLMDeployment, Pod, RouterView, World


def routers_of(deployment: LLMDeployment | None, pods: Iterable[Pod]) -> list[Router]:
    """Those that should have members, and those that may still have some."""
    named = (deployment.spec.routers if deployment and deployment.spec else None) or []
    remembered = [each.router for each in _statuses(deployment).values()]
    noted = [router for pod in pods for router in pod.progress.routers or []]
    return list(dict.fromkeys([*named, *remembered, *noted]))


def marked(world: World, pod: Pod) -> Pod:
    if not (world.routers and pod.leads and pod.ip):
        return pod
    address, spec = _address(pod), _spec_for(pod, world)
    named = {router: world.routers[router] for router in (spec.routers if spec else None) or []}
    users = (
        router.service
        for router in pod.progress.routers or []
        if pod.gate is not None
        and _answers_for_its_address(pod, world)
        and _may_use(world.routers[router], address)
    )
    return replace(
        pod,
        # A router that cannot be read must not make every engine count as absent.
        unlisted=any(
            view.known and not view.problem and address not in _used_by_all(view)
            for view in named.values()
        ),
        isolated=any(address in _isolated(world, router) for router in named),
        used_by=next(users, None),
    )


def to_note(pod: Pod, world: World) -> list[Router] | None:
    """What `Progress.routers` should be."""
    noted, spec = pod.progress.routers or [], _spec_for(pod, world)
    if spec is None or not pod.leads or pod.leaving or pod in world.proxies:
        return pod.progress.routers
    named = spec.routers or []
    unfinished = [
        router
        for router in noted
        if router not in named
        and not world.routers[router].problem
        and _may_use(world.routers[router], _address(pod))
    ]
    return list(dict.fromkeys([*named, *unfinished])) or None


def changes(world: World) -> Iterator[SetMembers]:
    for router, view in world.routers.items():
        if (desired := _desired_members(world, router)) != view.desired:
            yield SetMembers(router, desired)


def statuses(world: World) -> list[RouterStatus]:
    spec = world.deployment.spec if world.deployment else None
    found = []
    for router, view in world.routers.items():
        desired, before = _desired_members(world, router), _statuses(world.deployment).get(router)
        sure = view.known and view.desired == desired
        left = (view.listed | view.in_use) if sure else frozenset(before.members if before else ())
        members = desired.wanted | (desired.unwanted & left)
        named = spec is None or router in (spec.routers or [])
        # A router that was taken out of the spec and cannot be reached is given up.
        if named or (members and not view.problem):
            isolated = sorted(_isolated(world, router) & members)
            found.append(
                RouterStatus(
                    router=router, members=sorted(members), isolated=isolated, problem=view.problem
                )
            )
    return found


def _desired_members(world: World, router: Router) -> DesiredMembers:
    pods = [pod for pod in world.pods if pod.ip and router in (pod.progress.routers or [])]
    before = _statuses(world.deployment).get(router)
    # A member's note can be lost with its annotation, and a removal may be final.
    on_record = before.members if before else []
    members = [pod for pod in world.pods if pod.leads and _address(pod) in on_record]
    wanted = frozenset(_address(pod) for pod in pods + members if _belongs(pod, router, world))
    ours = {_address(pod) for pod in pods if _answers_for_its_address(pod, world)}
    ours.update(on_record)
    return DesiredMembers(
        wanted, frozenset(ours - wanted), frozenset(before.isolated if before else ())
    )


def _answers_for_its_address(pod: Pod, world: World) -> bool:
    """An ended pod's may be someone else's by now. That is left to the status, if that has it."""
    if not pod.ended:
        return True
    may_be_listed = pod.gate is not None and not pod.progress.intent.draining
    taken = any(each.ip == pod.ip and not each.ended for each in world.pods)
    on_record = any(_address(pod) in each.members for each in _statuses(world.deployment).values())
    return may_be_listed and not (on_record or taken)


def _belongs(pod: Pod, router: Router, world: World) -> bool:
    spec = _spec_for(pod, world)
    named = spec is None or router in (spec.routers or [])
    return bool(named and pod.gate and pod.ready and not pod.ended)


def _may_use(view: RouterView, address: str) -> bool:
    told = view.desired is not None and address not in view.desired.wanted
    return not (told and view.known) or address in view.in_use


def _used_by_all(view: RouterView) -> frozenset[str]:
    return view.listed - view.missing - view.isolated


def _isolated(world: World, router: Router) -> frozenset[str]:
    view, before = world.routers[router], _statuses(world.deployment).get(router)
    remembered = frozenset(before.isolated if before else ())
    return view.isolated if view.known and view.desired else view.isolated | remembered


def _statuses(deployment: LLMDeployment | None) -> dict[Router, RouterStatus]:
    return {each.router: each for each in (deployment and deployment.status.routers) or []}


def _spec_for(pod: Pod, world: World) -> Spec | None:
    return world.deployment.spec if world.deployment and pod.owned else None


def _address(pod: Pod) -> str:
    return names.host_port(pod.ip or "", names.PROXY_PORT)
