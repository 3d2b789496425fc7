"""Follows each sidecar's state over one long request, and sends it intents."""

import asyncio
import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus

import aiohttp

from llmscaler.api import names, sidecar
from llmscaler.api.sidecar import Intent, Load, SidecarState
from llmscaler.api.signing import Signer
from llmscaler.kube.store import Key

log = logging.getLogger(__name__)

RECONNECT_STEP_SECONDS = 0.1
MAX_RECONNECT_SECONDS = 2.0
WATCH_TIMEOUT = aiohttp.ClientTimeout(sock_connect=2, sock_read=3 * sidecar.HEARTBEAT_SECONDS)
UNREACHABLE_AFTER_SECONDS = 30
COMMAND_TIMEOUT = aiohttp.ClientTimeout(total=3)

# Sums up the loads of a deployment's pods, given by UID. A new result is worth a reconcile.
Digest = Callable[[Mapping[str, Load]], Hashable]


class SidecarError(Exception):
    """A sidecar did not take a command."""


@dataclass
class _Link:
    ip: str
    task: asyncio.Task[None] = field(init=False)
    state: SidecarState | None = None
    delivered: Intent | None = None
    # Set once it has been silent for a while.
    problem: str | None = None


class _LoadTracker:
    def __init__(self, digest: Digest, links: Mapping[str, _Link]) -> None:
        self._digest = digest
        self._loads = {uid: link.state.load for uid, link in links.items() if link.state}
        self._planned_for = digest(self._loads)

    def is_moved_by(self, uid: str, load: Load) -> bool:
        self._loads[uid] = load
        return self._digest(self._loads) != self._planned_for


class Sidecars:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        tasks: asyncio.TaskGroup,
        signer: Signer,
        on_change: Callable[[Key], None],
    ) -> None:
        self._session = session
        self._tasks = tasks
        self._signer = signer
        self._on_change = on_change
        self._links: dict[Key, dict[str, _Link]] = {}
        self._load_trackers: dict[Key, _LoadTracker] = {}

    def follow(self, key: Key, ips_by_uid: Mapping[str, str], digest: Digest | None) -> None:
        """Follow exactly these pods of a deployment. With no digest, load alone wakes nothing."""
        links = self._links.setdefault(key, {})
        for uid, link in list(links.items()):
            if ips_by_uid.get(uid) != link.ip:
                links.pop(uid).task.cancel()
        for uid, ip in ips_by_uid.items():
            if uid not in links:
                link = links[uid] = _Link(ip)
                link.task = self._tasks.create_task(self._keep_watching(key, uid, link))
        self._load_trackers.pop(key, None)
        if links and digest:
            self._load_trackers[key] = _LoadTracker(digest, links)
        if not links:
            del self._links[key]

    def state(self, key: Key, uid: str) -> SidecarState | None:
        link = self._links.get(key, {}).get(uid)
        return link.state if link else None

    def problem(self, key: Key, uid: str) -> str | None:
        link = self._links.get(key, {}).get(uid)
        return link.problem if link and not link.state else None

    async def send(self, key: Key, uid: str, intent: Intent) -> None:
        if (link := self._links.get(key, {}).get(uid)) is None:
            raise SidecarError("the pod has no address")
        # The state that acknowledges it is still on its way.
        if link.delivered == intent:
            return
        try:
            async with self._session.put(
                _url(link.ip, sidecar.INTENT_PATH),
                headers=self._signer.headers(uid, {"intent": intent.to_dict()}),
                timeout=COMMAND_TIMEOUT,
                raise_for_status=True,
            ):
                link.delivered = intent
        except aiohttp.ClientResponseError as error:
            raise SidecarError(f"the sidecar at {link.ip} answered {error.status}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SidecarError(f"the sidecar at {link.ip} did not answer: {error!r}") from error

    async def _keep_watching(self, key: Key, uid: str, link: _Link) -> None:
        clock = asyncio.get_running_loop().time
        failures, heard_at = 0, clock()
        while True:
            cause = "its sidecar ended the connection"
            try:
                await self._watch(key, uid, link)
            # A line that is too long, or is no state, raises a ValueError.
            except (
                aiohttp.ClientError,
                aiohttp.http.HttpProcessingError,
                TimeoutError,
                ValueError,
            ) as error:
                log.debug("lost the sidecar at %s: %s", link.ip, type(error).__name__)
                cause = _cause_of(error)
            except Exception:
                # It runs in a user's pod, and what it says must not end the operator.
                log.exception("cannot use a report of the sidecar at %s", link.ip)
            link.delivered = None
            if link.state:
                link.state, link.problem, failures, heard_at = None, None, 0, clock()
                self._on_change(key)
            elif link.problem != cause and clock() - heard_at >= UNREACHABLE_AFTER_SECONDS:
                log.warning("%s/%s: the pod at %s: %s", *key, link.ip, cause)
                link.problem = cause
                self._on_change(key)
            failures += 1
            await asyncio.sleep(min(failures * RECONNECT_STEP_SECONDS, MAX_RECONNECT_SECONDS))

    async def _watch(self, key: Key, uid: str, link: _Link) -> None:
        async with self._session.get(
            _url(link.ip, sidecar.WATCH_PATH),
            headers=self._signer.headers(uid),
            timeout=WATCH_TIMEOUT,
            raise_for_status=True,
        ) as stream:
            async for line in stream.content:
                state = SidecarState.model_validate_json(line)
                before, link.state = link.state, state
                tracker = self._load_trackers.get(key)
                if state.differs_beyond_load(before) or (
                    tracker and tracker.is_moved_by(uid, state.load)
                ):
                    self._on_change(key)


def _cause_of(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientResponseError) and error.status == HTTPStatus.FORBIDDEN:
        return "its sidecar refuses the operator's signature: compare the two nodes' clocks"
    if isinstance(
        error, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError | ValueError
    ):
        return f"what answers on port {names.CONTROL_PORT} is not its sidecar"
    return (
        f"the operator cannot reach port {names.CONTROL_PORT}: look at network policies and meshes"
    )


def _url(ip: str, path: str) -> str:
    return f"http://{names.host_port(ip, names.CONTROL_PORT)}{path}"
