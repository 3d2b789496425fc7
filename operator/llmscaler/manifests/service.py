"""The Service in front of a deployment's engines."""

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.manifests.params import Owner


def service(owner: Owner, port: int) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": owner.metadata(owner.name, {names.DEPLOYMENT_LABEL: owner.name}),
        "spec": {
            "selector": {names.SERVICE_LABEL: owner.name},
            "ports": [{"name": "http", "port": port, "targetPort": names.PROXY_PORT}],
        },
    }


def working_port(body: Json) -> int | None:
    """The Service's port, or None if someone has changed what it leads to."""
    spec = body["spec"]
    if spec.get("selector") != {names.SERVICE_LABEL: body["metadata"]["name"]}:
        return None
    ports = (
        each["port"] for each in spec.get("ports", []) if each["targetPort"] == names.PROXY_PORT
    )
    return next(ports, None)
