"""The NetworkPolicy over a deployment's pods."""

from typing import Any

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.spec import NetworkPolicy
from llmscaler.manifests.params import Owner


def network_policy(owner: Owner, wanted: NetworkPolicy) -> Json:
    own_pods = {"matchLabels": {names.MEMBER_LABEL: owner.name}}
    clients = {"from": wanted.clients} if wanted.clients else {}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": owner.metadata(owner.name, {names.DEPLOYMENT_LABEL: owner.name}),
        "spec": {
            "podSelector": own_pods,
            "policyTypes": ["Ingress"],
            "ingress": [
                # The runtime and NCCL pick their ports at random.
                {"from": [{"podSelector": own_pods}]},
                {**clients, "ports": [{"protocol": "TCP", "port": names.PROXY_PORT}]},
                # For any Prometheus. Commands there are signed.
                {"ports": [{"protocol": "TCP", "port": names.CONTROL_PORT}]},
            ],
        },
    }


def is_current(body: Json, wanted: Json) -> bool:
    return bool(_as_stored(body["spec"]) == _as_stored(wanted["spec"]))


def _as_stored(value: Any) -> Any:
    """The API server drops nulls, empty lists and empty label maps."""
    if isinstance(value, list):
        return [_as_stored(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _as_stored(item)
        for key, item in value.items()
        if item not in (None, []) and (item or key != "matchLabels")
    }
