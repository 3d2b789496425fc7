"""Signed commands: short-lived Ed25519 JWTs, each good for one recipient."""

import hmac
import time
from pathlib import Path

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from llmscaler.api.base import Json

LIFETIME_SECONDS = 60
CLOCK_SKEW_SECONDS = 30


class RefusedError(Exception):
    """The command is not the operator's, not for this recipient, or too old."""


class Signer:
    def __init__(self, key: Ed25519PrivateKey | None = None) -> None:
        self._key = key or Ed25519PrivateKey.generate()
        self.public_pem = (
            self._key.public_key()
            .public_bytes(
                serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
            )
            .decode()
        )

    @classmethod
    def from_pem(cls, pem: str) -> "Signer":
        key = serialization.load_pem_private_key(pem.encode(), password=None)
        if not isinstance(key, Ed25519PrivateKey):
            raise ValueError("the signing key is not an Ed25519 key")
        return cls(key)

    @property
    def private_pem(self) -> str:
        return self._key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        ).decode()

    def derive(self, purpose: str) -> bytes:
        """A secret for another use, which every replica arrives at with nothing more stored."""
        return hmac.digest(self._key.private_bytes_raw(), purpose.encode(), "sha256")

    def headers(self, pod_uid: str, claims: Json | None = None) -> dict[str, str]:
        payload = {**(claims or {}), "aud": pod_uid, "exp": int(time.time()) + LIFETIME_SECONDS}
        return {"Authorization": f"Bearer {jwt.encode(payload, self._key, algorithm='EdDSA')}"}


class Verifier:
    def __init__(self, public_key_path: Path, pod_uid: str) -> None:
        self._path = public_key_path
        self._pod_uid = pod_uid

    def claims(self, authorization: str | None) -> Json:
        try:
            return jwt.decode(
                (authorization or "").removeprefix("Bearer "),
                # Read each time: the kubelet rewrites the file when the key is replaced.
                self._path.read_text(),
                algorithms=["EdDSA"],
                audience=self._pod_uid,
                leeway=CLOCK_SKEW_SECONDS,
                options={"require": ["aud", "exp"]},
            )
        except (jwt.PyJWTError, OSError, ValueError) as error:
            raise RefusedError(f"command refused: {error}") from error
