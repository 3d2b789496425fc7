"""Checks an API key before its request takes a place.

An engine may have its key from elsewhere, so only the engines can say that one is wrong.
"""

import asyncio
import hashlib
import time
from http import HTTPStatus

import httpx

from llmscaler.api.load import KEY_CHECK
from llmscaler.sidecar.api_keys import ApiKeys
from llmscaler.sidecar.balancer.members import Member, Members
from llmscaler.sidecar.proxy.bodies import QueueLimitError
from llmscaler.sidecar.proxy.marks import Mark

# How long it is remembered that an engine took a key, and any other result.
ACCEPTED_SECONDS, OTHERWISE_SECONDS = 60, 1
MOST_REMEMBERED = 1024
CHECKS_AT_ONCE = 4
ANSWER_SECONDS, TURN_SECONDS = 2, 10


class KeyCheck:
    def __init__(self, members: Members, client: httpx.AsyncClient, keys: ApiKeys) -> None:
        self._members = members
        self._client = client
        self._keys = keys
        # By the header's digest: whether it passes, and until when.
        self._results: dict[bytes, tuple[bool, float]] = {}
        self._turns = asyncio.Semaphore(CHECKS_AT_ONCE)

    async def passes(self, authorization: bytes) -> bool:
        if await self._keys.accepts(authorization.partition(b" ")[2]):
            return True
        if not self._members.serving:
            # The engines that are to come will read what is stored.
            return not self._keys.current or bool(self._remembered(authorization))
        # Where no key is needed, every client may send another.
        return await self._is_accepted(b"") or await self._is_accepted(authorization)

    def _remembered(self, authorization: bytes) -> bool | None:
        passes, until = self._results.get(hashlib.sha256(authorization).digest(), (None, 0))
        return passes if time.monotonic() < until else None

    async def _is_accepted(self, authorization: bytes) -> bool:
        if (passes := self._remembered(authorization)) is not None:
            return passes
        try:
            await asyncio.wait_for(self._turns.acquire(), TURN_SECONDS)
        except TimeoutError:
            raise QueueLimitError("too many unknown API keys are being checked") from None
        try:
            if (passes := self._remembered(authorization)) is None:
                passes, seconds = await self._ask_all(authorization)
                if len(self._results) >= MOST_REMEMBERED:
                    self._results.clear()
                digest = hashlib.sha256(authorization).digest()
                self._results[digest] = passes, time.monotonic() + seconds
        finally:
            self._turns.release()
        return passes

    async def _ask_all(self, authorization: bytes) -> tuple[bool, float]:
        for member in self._members.serving:
            if (status := await self._ask(member, authorization)) != HTTPStatus.UNAUTHORIZED:
                is_sure = status is not None and status < HTTPStatus.INTERNAL_SERVER_ERROR
                return True, ACCEPTED_SECONDS if is_sure else OTHERWISE_SECONDS
        return not self._members.serving, OTHERWISE_SECONDS

    async def _ask(self, member: Member, authorization: bytes) -> int | None:
        headers = [(n.encode(), v.encode()) for n, v in Mark(member.uid, KEY_CHECK).headers.items()]
        headers += [(b"Authorization", authorization)] if authorization else []
        try:
            url = f"{member.origin}/v1/models"
            response = await self._client.get(url, headers=headers, timeout=ANSWER_SECONDS)
        except httpx.HTTPError:
            return None
        return response.status_code
