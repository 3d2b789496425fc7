"""Which API keys a pod takes. An engine reads one key when it starts, so the proxy stands between.

A pod knows the keys that its copy of the Secret has held. Of others it knows only the digests,
which the operator collects from all pods.
"""

import asyncio
import hashlib
import hmac
import json
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from llmscaler.api.sidecar import Keyring
from llmscaler.sidecar.http.messages import HttpError

READ_SECONDS, TURN_SECONDS = 1, 10
MOST_REMEMBERED = 1024


def digest_of(key: bytes, deployment: str) -> str:
    """Slow to guess from, since whoever can read the resource sees it."""
    salt = f"llmscaler {deployment}".encode()
    return hashlib.scrypt(key, salt=salt, n=2**14, r=8, p=1, dklen=16).hex()


class ApiKeys:
    def __init__(self, deployment: str, path: str | None, at_start: str | None = None) -> None:
        self.keyring = Keyring()
        self.current = (at_start or "").encode()
        # Of the current key, where that can change.
        self.digest: str | None = None
        self._deployment = deployment
        self._path = Path(path) if path else None
        self._replaced_at: dict[bytes, float] = {}
        # The slow digest of each key that a client has offered, by a fast one.
        self._digests: dict[bytes, str] = {}
        self._turn = asyncio.Lock()
        self._read()

    @property
    def known(self) -> list[bytes]:
        """The newest first."""
        return [*filter(None, [self.current]), *reversed(self._replaced_at)]

    async def run(self) -> None:
        hashed = b""
        while self._path:
            self._read()
            if (key := self.current) != hashed:
                self.digest = await asyncio.to_thread(digest_of, key, self._deployment)
                self._digests[hashlib.sha256(key).digest()], hashed = self.digest, key
            await asyncio.sleep(READ_SECONDS)

    async def accepts(self, offered: bytes) -> bool:
        if offered and not self.is_valid(offered) and self._listed() - {self.digest}:
            await self._learn(offered)
        return self.is_valid(offered)

    def is_valid(self, offered: bytes) -> bool:
        """For a key that `accepts` has seen."""
        if self.current and hmac.compare_digest(offered, self.current):
            return True
        for key, at in self._replaced_at.items():
            if hmac.compare_digest(offered, key):
                return time.time() < at + self.keyring.overlap_seconds
        return self._digests.get(hashlib.sha256(offered).digest()) in self._listed()

    def _listed(self) -> set[str]:
        since = time.time() - self.keyring.overlap_seconds
        keys = self.keyring.keys
        return {k.digest for k in keys if k.retired_at is None or k.retired_at.timestamp() > since}

    async def _learn(self, offered: bytes) -> None:
        if (fast := hashlib.sha256(offered).digest()) in self._digests:
            return
        try:
            async with asyncio.timeout(TURN_SECONDS), self._turn:
                if fast not in self._digests:
                    slow = await asyncio.to_thread(digest_of, offered, self._deployment)
                    self._remember(fast, slow)
        except TimeoutError:
            message = "too many unknown API keys are being checked"
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, message) from None

    def _remember(self, fast: bytes, slow: str) -> None:
        if len(self._digests) >= MOST_REMEMBERED:
            listed = self._listed()
            self._digests = {key: each for key, each in self._digests.items() if each in listed}
        self._digests[fast] = slow

    def _read(self) -> None:
        """A Secret that is emptied or deleted leaves the last key in force."""
        stored = b""
        with suppress(FileNotFoundError):
            stored = self._path.read_bytes().strip() if self._path else b""
        if stored and stored != self.current:
            if self.current:
                self._replaced_at[self.current] = time.time()
            self._replaced_at.pop(stored, None)
            self.current = stored


class EngineKey:
    """The key that the engine started with. It is kept on a volume, for a restarted sidecar."""

    def __init__(self, keys: ApiKeys, at_start: str | None, path: Path) -> None:
        self._keys = keys
        self._path = path
        self.value = at_start or ""
        with suppress(FileNotFoundError):
            self.value = json.loads(path.read_bytes())

    def try_another(self) -> None:
        """After a refusal: the engine has restarted, and read the Secret again."""
        known = [each.decode(errors="replace") for each in self._keys.known]
        if known:
            following = known.index(self.value) + 1 if self.value in known else 0
            self.value = known[following % len(known)]

    def save(self) -> None:
        if self.value:
            draft = self._path.with_suffix(".new")
            draft.touch(0o600)
            draft.write_text(json.dumps(self.value))
            draft.replace(self._path)

    def in_place_of(self, offered: bytes) -> dict[str, str]:
        """The header that makes the engine judge a key as we do."""
        if not self.value or (is_own := offered == self.value.encode()) == self._keys.is_valid(
            offered
        ):
            return {}
        return {"Authorization": "Bearer" if is_own else f"Bearer {self.value}"}
