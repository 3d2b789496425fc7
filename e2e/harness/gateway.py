"""Real Traefik as a Gateway, on loopback in the cluster's network."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from e2e.cluster.api_server import LOOPBACK, free_port
from e2e.cluster.tools import traefik
from e2e.harness.kubectl import Json, kubectl
from e2e.harness.namespace import Namespace

GROUP = "gateway.networking.k8s.io"
# All that Traefik watches.
_PLURALS = {
    "GatewayClass": "gatewayclasses",
    "Gateway": "gateways",
    "HTTPRoute": "httproutes",
    "GRPCRoute": "grpcroutes",
    "TLSRoute": "tlsroutes",
    "ReferenceGrant": "referencegrants",
    "BackendTLSPolicy": "backendtlspolicies",
}


@asynccontextmanager
async def gateway(space: Namespace, rules: list[Json]) -> AsyncIterator[str]:
    """Yields the address at which an HTTPRoute with these rules is served."""
    definitions = "\n".join(json.dumps(_definition(*each)) for each in _PLURALS.items())
    await kubectl("apply", "--server-side", "-f", "-", stdin=definitions)
    await kubectl("wait", "--for=condition=Established", "-f", "-", stdin=definitions)
    port = free_port()
    await space.apply(*_objects(port, rules))
    process = await asyncio.create_subprocess_exec(
        traefik(),
        f"--entrypoints.web.address={LOOPBACK}:{port}",
        f"--providers.kubernetesgateway.namespaces={space.name}",
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
    )
    try:
        yield f"http://{LOOPBACK}:{port}"
    finally:
        process.kill()
        await process.wait()


def _definition(kind: str, plural: str) -> Json:
    """With no schema, and so with no defaults: `_objects` spells those out."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions: list[Json] = [
        {"name": name, "served": True, "storage": name == "v1", "schema": schema}
        | {"subresources": {"status": {}}}
        for name in ("v1", "v1beta1")
    ]
    approval = {"api-approved.kubernetes.io": "unapproved, a stand-in for tests"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}", "annotations": approval},
        "spec": {
            "group": GROUP,
            "scope": "Cluster" if kind == "GatewayClass" else "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": versions,
        },
    }


def _objects(port: int, rules: list[Json]) -> list[Json]:
    listener = {"name": "web", "protocol": "HTTP", "port": port}
    listener["allowedRoutes"] = {"namespaces": {"from": "Same"}}
    service = {"group": "", "kind": "Service", "weight": 1}
    rules = [rule | {"backendRefs": [service | b for b in rule["backendRefs"]]} for rule in rules]
    specs = {
        "GatewayClass": {"controllerName": "traefik.io/gateway-controller"},
        "Gateway": {"gatewayClassName": "public", "listeners": [listener]},
        "HTTPRoute": {
            "parentRefs": [{"group": GROUP, "kind": "Gateway", "name": "public"}],
            "rules": rules,
        },
    }
    head = {"apiVersion": f"{GROUP}/v1", "metadata": {"name": "public"}}
    return [{**head, "kind": kind, "spec": spec} for kind, spec in specs.items()]
