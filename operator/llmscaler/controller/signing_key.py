"""The key that signs commands. The operator makes it, so the chart renders no secret."""

import asyncio
import base64
import logging
from http import HTTPStatus

from llmscaler.api.signing import Signer
from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.kinds import SECRETS

log = logging.getLogger(__name__)

RETRY_SECONDS = 1


async def load_or_create(kube: Kube, namespace: str, name: str) -> Signer:
    while True:
        try:
            return await _load(kube, namespace, name) or await _create(kube, namespace, name)
        except KubeError as error:
            log.warning("cannot get the signing key: %s", error)
            await asyncio.sleep(RETRY_SECONDS)


async def _load(kube: Kube, namespace: str, name: str) -> Signer | None:
    try:
        secret = await kube.get(SECRETS, namespace, name)
    except KubeError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise
    return Signer.from_pem(base64.b64decode(secret["data"]["private.pem"]).decode())


async def _create(kube: Kube, namespace: str, name: str) -> Signer:
    signer = Signer()
    pems = {"private.pem": signer.private_pem, "public.pem": signer.public_pem}
    await kube.create(
        SECRETS, {"metadata": {"namespace": namespace, "name": name}, "stringData": pems}
    )
    return signer
