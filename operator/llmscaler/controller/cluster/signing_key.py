"""The key that signs commands. The operator makes it, so the chart renders no secret.

Whatever the Secret holds is the key, which is how replicas agree. One that finds the Secret gone
puts back the key that it has, so the key is lost only if no replica is running.
"""

import asyncio
import base64
import logging
from dataclasses import dataclass

from llmscaler.api import names
from llmscaler.api.signing import Signer
from llmscaler.controller.cluster.cache import Cache
from llmscaler.kube.client import Kube, KubeError, or_none
from llmscaler.kube.kinds import PODS, SECRETS

log = logging.getLogger(__name__)

RETRY_SECONDS = 1
POLL_SECONDS = 2


@dataclass(frozen=True)
class SigningKey:
    kube: Kube
    namespace: str
    secret: str

    async def load_or_create(self, offer: Signer) -> Signer:
        """The key in the Secret, which is `offer` if there was none."""
        while True:
            try:
                return await self._load() or await self._store(offer)
            except KubeError as error:
                log.warning("cannot get the signing key: %s", error)
            except (KeyError, TypeError, ValueError):
                log.error(
                    "Secret %s/%s has no Ed25519 key in private.pem: delete it to get a new one",
                    *(self.namespace, self.secret),
                )
            await asyncio.sleep(RETRY_SECONDS)

    async def wait_for_rotation(self, signer: Signer) -> Signer:
        """Returns once the Secret holds another key."""
        while (found := await self.load_or_create(signer)).public_pem == signer.public_pem:
            await asyncio.sleep(POLL_SECONDS)
        log.warning("the signing key has been replaced")
        return found

    async def _load(self) -> Signer | None:
        if (secret := await or_none(self.kube.get(SECRETS, self.namespace, self.secret))) is None:
            return None
        return Signer.from_pem(base64.b64decode(secret["data"]["private.pem"]).decode())

    async def _store(self, signer: Signer) -> Signer:
        metadata = {"namespace": self.namespace, "name": self.secret}
        pems = {"private.pem": signer.private_pem, "public.pem": signer.public_pem}
        await self.kube.create(SECRETS, {"metadata": metadata, "stringData": pems})
        log.info("stored the signing key in Secret %s", self.secret)
        return signer


async def keep_agents_current(kube: Kube, cache: Cache, signer: Signer) -> None:
    """A kubelet takes over a minute to refresh a Secret's volume, unless the pod changes."""
    wanted = {names.PUBLIC_KEY_ANNOTATION: signer.public_pem}
    while True:
        for pod in cache.node_agents():
            if wanted.items() <= pod["metadata"].get("annotations", {}).items():
                continue
            try:
                cache.pods.put(await kube.patch(PODS, pod, {"metadata": {"annotations": wanted}}))
            except KubeError as error:
                level = logging.DEBUG if error.stale else logging.WARNING
                log.log(level, "cannot annotate %s: %s", pod["metadata"]["name"], error)
        await asyncio.sleep(POLL_SECONDS)
