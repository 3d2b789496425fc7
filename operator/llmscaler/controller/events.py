"""Publishes Events on an LLMDeployment."""

import logging
import secrets
from http import HTTPStatus

from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.kinds import EVENTS
from llmscaler.kube.objects import timestamp
from llmscaler.manifests.params import Owner
from llmscaler.plan.actions import Event

log = logging.getLogger(__name__)

MAX_MESSAGE = 1024


async def publish(kube: Kube, owner: Owner, event: Event, once_for: str | None = None) -> None:
    """With `once_for`, a retry makes no second Event."""
    log.log(
        logging.WARNING if event.warning else logging.INFO,
        "%s/%s: %s: %s",
        *(owner.namespace, owner.name, event.reason, event.message),
    )
    name = f"{owner.name}.{once_for or secrets.token_hex(8)}"
    body = {
        "metadata": {"namespace": owner.namespace, "name": name},
        "involvedObject": {**owner.reference, "namespace": owner.namespace},
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": event.message[:MAX_MESSAGE],
        "source": {"component": "llmscaler"},
        "firstTimestamp": timestamp(),
        "lastTimestamp": timestamp(),
        "count": 1,
    }
    try:
        await kube.create(EVENTS, body)
    except KubeError as error:
        # A refusal is final: the Event exists already, or its namespace is being deleted.
        if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise
