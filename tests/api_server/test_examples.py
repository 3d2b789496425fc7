"""The examples, against a real API server."""

import json

import yaml

from llmscaler.api import names
from tests.api_server.rig import ROOT
from tests.cli.rendering import rendered

EXAMPLES = ROOT / "examples"
# Their CRDs are other projects'.
FOREIGN_KINDS = ("HTTPRoute", "InferencePool", "ScaledObject")


def documents(path):
    return [each for each in yaml.safe_load_all(path.read_text()) if each and "kind" in each]


def accepted(api, bodies):
    stream = "\n".join(map(json.dumps, bodies))
    return api.run("create", "--dry-run=server", "-f", "-", stdin=stream).splitlines()


def test_every_example_is_accepted_and_so_is_all_that_it_would_make(api, tmp_path):
    written = {path: documents(path) for path in EXAMPLES.rglob("*.yaml")}
    ours = [path for path, each in written.items() if any(e["kind"] == names.KIND for e in each)]
    assert len(ours) > 8
    bodies = [e for each in written.values() for e in each if e["kind"] not in FOREIGN_KINDS]
    on_host = EXAMPLES / "prefill-decode.yaml"
    settings = {"namespace": "n", "pods": {"sidecarImage": "s", "allowHostAccess": True}}
    (config := tmp_path / "settings.yaml").write_text(json.dumps(settings))
    bodies += rendered(on_host, "--namespace", api.namespace, "--config", config)
    bodies += rendered(*set(ours) - {on_host}, "--namespace", api.namespace)
    # A pod's must exist.
    classes = [each for each in bodies if each["kind"] == "PriorityClass"]
    api.run("create", "-f", "-", stdin="\n".join(map(json.dumps, classes)))
    bodies = [each for each in bodies if each not in classes]
    assert len(accepted(api, bodies)) == len(bodies)


def test_the_argo_cd_patch_applies(api):
    api.run("create", "configmap", "argocd-cm", "--from-literal=kept=yes")
    api.run("patch", "configmap", "argocd-cm", "--patch-file", EXAMPLES / "argocd/health.yaml")
    key = f"resource.customizations.health.{names.GROUP}_{names.KIND}"
    assert set(api.get("configmap", "argocd-cm")["data"]) == {"kept", key}


def test_the_route_and_the_own_service_lead_to_what_is_made():
    [service] = [each for each in rendered(EXAMPLES / "minimal.yaml") if each["kind"] == "Service"]
    [route] = documents(EXAMPLES / "httproute.yaml")
    backend = {"name": service["metadata"]["name"], "port": service["spec"]["ports"][0]["port"]}
    assert route["spec"]["rules"][0]["backendRefs"] == [backend]

    _, own = documents(EXAMPLES / "own-service.yaml")
    assert own["spec"]["selector"] == service["spec"]["selector"]
    assert own["spec"]["ports"][0]["targetPort"] == service["spec"]["ports"][0]["targetPort"]
    assert "Service" not in [each["kind"] for each in rendered(EXAMPLES / "own-service.yaml")]
