"""What a balancer knows of the engines and of the other balancers, straight from their pods."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus

import httpx

from llmscaler.api import names, sidecar
from llmscaler.api.load import HEARTBEAT_SECONDS, Departure, LoadReport
from llmscaler.api.sidecar import Balancing, SidecarState
from llmscaler.common.http_client import TooLongError
from llmscaler.protocol.admission import Admission, Ticket
from llmscaler.protocol.balancing import Candidate
from llmscaler.protocol.resize import is_hung

log = logging.getLogger(__name__)

# After this its requests move if they can; after that, those that it has not begun to answer fail.
SILENT_SECONDS, LOST_SECONDS = 3 * HEARTBEAT_SECONDS, 10
RECONNECT_SECONDS = 0.25
# For a sidecar that has no /load: how often it is asked, and how old its gauges may be.
POLL_SECONDS, GAUGE_AGE_SECONDS = 0.25, 1.25


@dataclass(eq=False, kw_only=True)
class Member(Candidate):
    ip: str
    model_key: str = ""
    is_listed: bool = True
    serves: bool = False
    heard_at: float = field(default_factory=time.monotonic)
    has_room_since: float = 0
    reports: int = 0
    # How many of our requests it has, and how often it has come back.
    requests: int = 0
    recoveries: int = 0
    departure: Departure | None = None
    departs_since: float = 0
    # Our own count, for a sidecar that is too old to keep one.
    admission: Admission | None = None
    unanswered: set[asyncio.Timeout] = field(default_factory=set)

    @property
    def origin(self) -> str:
        return f"http://{names.host_port(self.ip, names.PROXY_PORT)}"

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self.heard_at >= SILENT_SECONDS

    @property
    def is_followed(self) -> bool:
        return self.is_listed or bool(self.requests or self.unanswered)

    def note_departure(self, departure: Departure | None) -> None:
        if (departure and departure.cause) != (self.departure and self.departure.cause):
            self.departs_since = time.monotonic()
        self.departure = departure

    def update(self, report: LoadReport) -> None:
        had_room = self.has_room
        super().update(report)
        self.reports += 1
        if not had_room:
            self.has_room_since = time.monotonic()

    @contextmanager
    def counting(self, size: int) -> Iterator[Ticket | None]:
        """Until the sidecar's next report does."""
        admission, reports, self.chosen_at = self.admission, self.reports, time.monotonic()
        ticket = admission.enter(size, self.chosen_at) if admission else None
        self.count(size)
        self.requests += 1
        try:
            yield ticket
        finally:
            self.requests -= 1
            if admission and ticket:
                admission.leave(ticket, time.monotonic())
                self.recount()
            elif reports == self.reports:
                self.count(size, -1)

    def note_output(self, ticket: Ticket | None) -> None:
        if self.admission and ticket:
            self.admission.note_output(ticket, time.monotonic())
            self.recount()

    def note_refusal(self) -> None:
        """A report follows."""
        self.free_places = 0
        self.reports += 1

    def recount(self) -> None:
        if self.admission:
            self.update(self.admission.report(time.monotonic()))

    @asynccontextmanager
    async def unless_lost(self) -> AsyncIterator[None]:
        """A machine that has gone closes no connection. This raises a TimeoutError then."""
        async with asyncio.timeout(None) as timeout:
            self.unanswered.add(timeout)
            try:
                yield
            finally:
                self.unanswered.discard(timeout)


class Members:
    def __init__(self, client: httpx.AsyncClient) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.listed: list[Member] = []
        self.has_heard = False
        self._client = client
        # By address: when the first request in that balancer's queue arrived.
        self._peers: dict[str, float] = {}
        # By address: the engines in which that balancer could set all its requests aside.
        self._peers_can_set_aside: dict[str, list[str]] = {}
        self._peer_tasks: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def serving(self) -> list[Member]:
        return [member for member in self.listed if member.serves]

    @property
    def earliest_elsewhere(self) -> float:
        return min(self._peers.values(), default=math.inf)

    def peers_can_set_aside(self, member: Member) -> bool:
        return all(member.uid in uids for uids in self._peers_can_set_aside.values())

    def follow(self, balancing: Balancing) -> None:
        known, peers = {(each.ip, each.uid): each for each in self.listed}, balancing.peers
        self.listed = [
            known.pop(key) if key in known else self._add(*key) for key in balancing.members.items()
        ]
        for member in self.listed:
            member.model_key = balancing.model_keys.get(member.uid, "")
        for member in known.values():
            member.is_listed = False
        for ip in self._peer_tasks.keys() - peers:
            self._peer_tasks.pop(ip).cancel()
        for ip in set(peers) - self._peer_tasks.keys():
            self._peer_tasks[ip] = self._own(asyncio.create_task(self._follow_peer(ip)))
        self.on_change()

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _add(self, ip: str, uid: str) -> Member:
        member = Member(uid, ip=ip)
        self._own(asyncio.create_task(self._follow_member(member)))
        return member

    def _own(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._disown)
        return task

    def _disown(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("stopped following a pod", exc_info=error)

    async def _follow_member(self, member: Member) -> None:
        def hear(report: LoadReport) -> bool:
            # Addresses are reused, also by other tenants.
            if member.uid not in ("", report.uid):
                raise ValueError("another pod has its address")
            member.admission = None
            member.update(report)
            self._note_word(member, report.departure, serves=report.accepting)
            return member.is_followed

        while member.is_followed:
            try:
                if not await self._read_reports(member.ip, hear):
                    await self._poll(member)
            except (httpx.HTTPError, ValueError) as error:
                self._note_silence(member, error)
                await asyncio.sleep(RECONNECT_SECONDS)

    async def _follow_peer(self, ip: str) -> None:
        def hear(report: LoadReport) -> bool:
            waited = report.waited_seconds
            self._peers[ip] = math.inf if waited is None else time.monotonic() - waited
            self._peers_can_set_aside[ip] = report.can_set_aside or []
            self.on_change()
            return True

        while True:
            try:
                await self._read_reports(ip, hear)
            except (httpx.HTTPError, ValueError) as error:
                log.debug("lost the balancer at %s: %s", ip, type(error).__name__)
            finally:
                self._peers.pop(ip, None)
                self._peers_can_set_aside.pop(ip, None)
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _read_reports(self, ip: str, hear: Callable[[LoadReport], bool]) -> bool:
        """Until `hear` has had enough. False if the pod has no such route."""
        url = _url(ip, sidecar.LOAD_PATH)
        async with self._client.stream("GET", url, timeout=SILENT_SECONDS) as response:
            if response.status_code == HTTPStatus.NOT_FOUND:
                return False
            has_spoken = False
            try:
                async for line in response.raise_for_status().aiter_lines():
                    if not (has_spoken := hear(LoadReport.model_validate_json(line))):
                        return True
            except TooLongError:
                # In time, every stream reaches the bound on a response.
                if has_spoken:
                    return True
        raise httpx.ReadError("its reports have ended")

    async def _poll(self, member: Member) -> None:
        admission = member.admission = member.admission or Admission()
        gauges_due = time.monotonic() + 2 * GAUGE_AGE_SECONDS
        while member.is_followed:
            asked_at, url = time.monotonic(), _url(member.ip, sidecar.STATE_PATH)
            response = await self._client.get(url, timeout=SILENT_SECONDS)
            state = SidecarState.model_validate_json(response.raise_for_status().content)
            waiting = state.load.waiting_in_engine
            # It reads no gauges while its engine is idle.
            if waiting is not None or (admission.has_gauges and not state.load.in_flight):
                gauges_due = asked_at + 2 * GAUGE_AGE_SECONDS
            admission.has_gauges = asked_at < gauges_due
            admission.ranks = (state.placement and state.placement.size) or admission.ranks
            admission.note_gauges(
                waiting or 0, None, asked_at - GAUGE_AGE_SECONDS, time.monotonic()
            )
            member.recount()
            departure = _departure_of(state)
            self._note_word(member, departure, serves=state.serving and not departure)
            await asyncio.sleep(POLL_SECONDS)

    def _note_word(self, member: Member, departure: Departure | None, *, serves: bool) -> None:
        member.recoveries += serves and not member.serves
        member.note_departure(departure)
        member.serves, member.heard_at, self.has_heard = serves, time.monotonic(), True
        self.on_change()

    def _note_silence(self, member: Member, error: Exception) -> None:
        if member.serves and member.is_listed:
            log.warning("lost the engine at %s: %s", member.ip, type(error).__name__)
        member.serves = False
        if time.monotonic() - member.heard_at >= LOST_SECONDS:
            while member.unanswered:
                member.unanswered.pop().reschedule(0)
        self.on_change()


def _departure_of(state: SidecarState) -> Departure | None:
    if state.unresponsive or is_hung(state):
        return Departure(cause="stall")
    return Departure(cause="drain") if state.terminating or state.intent.draining else None


def _url(ip: str, path: str) -> str:
    return f"http://{names.host_port(ip, names.CONTROL_PORT)}{path}"
