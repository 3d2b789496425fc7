"""Finding a router's pods, from Services as the API server fills them in."""

import json

import pytest

from llmscaler.api.router import Router
from llmscaler.controller.sources.routers import NoRouterError, find_pods
from llmscaler.kube.client import Kube

SELECTOR = {"app": "router", "tier": "front"}
TWO_PORTS = [{"name": "a", "port": 80, "targetPort": "http"}, {"name": "b", "port": 81}]


def create(api, kind, name, spec, labels=None):
    metadata = {"name": name, "labels": labels}
    body = {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec}
    api.run("create", "-f", "-", stdin=json.dumps(body))


def pod(api, name, ip, port, labels=SELECTOR, phase="Running"):
    container = {"name": "c", "image": "i", "ports": [{"name": "http", "containerPort": port}]}
    create(api, "Pod", name, {"containers": [container]}, labels)
    status = json.dumps({"status": {"phase": phase, "podIP": ip}})
    api.run("patch", "pod", name, "--subresource=status", "--patch", status)


@pytest.fixture
async def addresses(api, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    async with Kube.connect() as kube:

        async def look(service, port=None):
            router = Router(type="sglang", service=service, port=port)
            return [each.address for each in await find_pods(kube, api.namespace, router)]

        yield look


async def test_every_running_pod_is_found_at_its_own_port_ready_or_not(api, addresses):
    create(api, "Service", "router", {"selector": SELECTOR, "ports": TWO_PORTS})
    pod(api, "a", "10.0.0.1", 9001)
    pod(api, "b", "fd00::2", 9002)
    pod(api, "ended", "10.0.0.3", 9003, phase="Failed")
    pod(api, "other", "10.0.0.4", 9004, labels={"app": "router"})
    assert await addresses("router", 80) == ["10.0.0.1:9001", "[fd00::2]:9002"]
    assert await addresses("router", 81) == ["10.0.0.1:81", "[fd00::2]:81"]


async def test_a_service_that_leads_to_no_pod_is_refused_with_its_cause(api, addresses):
    create(api, "Service", "router", {"selector": SELECTOR, "ports": TWO_PORTS})
    create(api, "Service", "bare", {"ports": [{"port": 80}]})
    alias = {"type": "ExternalName", "externalName": "router.invalid", "selector": SELECTOR}
    create(api, "Service", "alias", alias)
    for service, port, cause in [
        ("absent", None, "does not exist"),
        ("alias", None, "is an ExternalName"),
        ("bare", None, "has no selector"),
        ("router", None, "has several ports"),
        ("router", 82, "has no TCP port 82"),
        ("router", 80, "selects no running pod"),
    ]:
        with pytest.raises(NoRouterError, match=cause):
            await addresses(service, port)
