"""Keeps the members of one router pod as they should be."""

import logging
import time
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field

from llmscaler.api.router import RouterRole
from llmscaler.routers.base import RouterApi
from llmscaler.routers.endpoint import Endpoint, RouterError

log = logging.getLogger(__name__)

# Gives the wanted and the unwanted, which may change during any call to the router.
Members = Callable[[], tuple[Set[str], Set[str]]]


@dataclass
class MemberState:
    """What one router pod is known, or may be supposed, to have as members."""

    # Everyone on the last list, ours or not.
    listed: set[str] = field(default_factory=set)
    # An add may have reached the router: until when it could still take effect.
    expected: dict[str, float] = field(default_factory=dict)
    # The part of those that the router is known to be working on.
    accepted: set[str] = field(default_factory=set)
    # Accepted once, and not listed in time.
    overdue: set[str] = field(default_factory=set)
    # A final removal may have reached the router.
    isolated: set[str] = field(default_factory=set)
    # The part of those that it is known to have reached.
    confirmed_isolated: set[str] = field(default_factory=set)

    @property
    def usable(self) -> set[str]:
        """Those that are sure to get requests."""
        return self.listed - self.isolated

    @property
    def in_use(self) -> set[str]:
        """Those that may get requests."""
        return (self.listed - self.confirmed_isolated) | self.expected.keys()

    def update(self, listed: set[str], now: float) -> None:
        self.listed = listed
        self.expected = {
            member: deadline
            for member, deadline in self.expected.items()
            if member not in listed and now < deadline
        }
        self.overdue = (self.overdue | (self.accepted - self.expected.keys())) - listed
        self.accepted &= self.expected.keys()
        self.isolated &= listed
        self.confirmed_isolated &= listed


def diff(state: MemberState, wanted: Set[str], unwanted: Set[str]) -> tuple[list[str], list[str]]:
    """Whom to add, and then whom to remove."""
    pending = wanted - state.listed
    to_add = sorted(pending - state.accepted)
    # Only ours count as a successor: nothing shows whether anyone else's member is isolated.
    if pending and not wanted & state.usable:
        return to_add, []
    return to_add, sorted((unwanted & state.listed) - state.confirmed_isolated)


class RouterSync:
    def __init__(
        self, api: RouterApi, endpoint: Endpoint, role: RouterRole, isolated: Set[str]
    ) -> None:
        self._api = api
        self._endpoint = endpoint
        self._role = role
        self.state = MemberState(isolated=set(isolated))
        # Whether the last attempt to read its list succeeded.
        self.known = False
        self.problem: str | None = None

    def expect(self, members: Iterable[str]) -> None:
        """An add of these may have reached the router, and take effect later."""
        self.state.expected |= dict.fromkeys(members, time.monotonic() + self._api.add_seconds)

    async def reconcile(self, members: Members) -> None:
        try:
            await self._read()
            refusal = await self._apply_diff(members)
            self.problem = refusal or self._overdue_problem(wanted=members()[0])
        except RouterError as error:
            self.problem = str(error)
        except Exception as error:
            # What one router says must not end the operator.
            log.exception("cannot manage the router at %s", self._endpoint.address)
            self.known, self.problem = False, f"could not be managed: {type(error).__name__}"

    async def _apply_diff(self, members: Members) -> str | None:
        """Returns a refusal, if there was one. It must not hold up the other members."""
        refusal = None
        # Each once at most, so that a router which ignores us is not asked without pause.
        tried: set[str] = set()
        while True:
            to_add, to_remove = diff(self.state, *members())
            member = next((each for each in to_add + to_remove if each not in tried), None)
            if member is None:
                return refusal
            tried.add(member)
            try:
                await (self._add(member) if member in to_add else self._remove(member))
            except RouterError as error:
                if error.status is None:
                    raise
                refusal = str(error)

    async def _read(self) -> None:
        try:
            listed = await self._api.members(self._endpoint, self._role)
        except RouterError:
            self.known = False
            # It may be restarting, and would then forget them.
            self.state.accepted.clear()
            raise
        self.state.update(listed, time.monotonic())
        self.known = True

    async def _add(self, member: str) -> None:
        # First, so that the pod does not drain while this request is on its way.
        self.expect([member])
        await self._api.add(self._endpoint, self._role, member)
        self.state.accepted.add(member)

    async def _remove(self, member: str) -> None:
        try:
            gone = await self._api.remove(self._endpoint, self._role, member)
        except RouterError:
            if self._api.removal_is_final:
                self.state.isolated.add(member)
            raise
        if gone:
            self.state.update(self.state.listed - {member}, time.monotonic())
        elif self._api.removal_is_final:
            self.state.isolated.add(member)
            self.state.confirmed_isolated.add(member)

    def _overdue_problem(self, wanted: Set[str]) -> str | None:
        self.state.overdue &= wanted
        if not self.state.overdue:
            return None
        return (
            f"accepted {min(self.state.overdue)} but has not listed it:"
            " can it reach the pod, and has it the engine's API key?"
        )
