"""`llmscaler render`, on files as people save them."""

import json

import pytest
import yaml

from llmscaler.api import crd
from llmscaler.cli.reference import reference
from llmscaler.cli.render import admission
from tests.api_server.rig import ROOT
from tests.cli.rendering import refusal, render, rendered

PLAIN = """\
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-8B
"""
BODY = yaml.safe_load(PLAIN)
OTHER = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "other"}}
STORED = BODY | {"metadata": {"name": "qwen", "uid": "u", "generation": 3}, "status": {"a": 1}}


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        f"---\n{yaml.safe_dump(OTHER)}---\n# nothing\n---\n{PLAIN}---\n",
        json.dumps(BODY, indent="\t"),
        json.dumps(OTHER) + json.dumps(BODY),
        yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [OTHER, STORED]}),
        PLAIN + "  engine:\n  replicas: 1.0\n",
    ],
)
def test_the_way_it_was_saved_changes_nothing(saved):
    assert rendered("-", stdin=saved) == rendered("-", stdin=PLAIN)


@pytest.mark.parametrize(
    ("added", "words"),
    [
        ("  replica: 2", "-:7: spec.replica: is not a field: did you mean replicas?"),
        ("  tensorParallel: 2", "did you mean spec.engine.tensorParallel?"),
        ("  engine: {tensor_parallel: 2}", "did you mean tensorParallel?"),
        ("  engine:\n    args:\n    - --seed\n    - 7", "-:10: spec.engine.args[1]: must be text"),
        ("  engine: {env: [{name: A, value: y}]}", "is read as true: put it in quotes"),
        ("  engine: {args: --seed=7}", "must be a list, not text"),
        ('  replicas: "2"', "must be a whole number, not text"),
        ("  autoscaling: {}", "-:7: spec.autoscaling.maxReplicas: is required"),
        ("  model: other", "-:7: model is given twice"),
        ("\treplicas: 2", "-:7: not valid YAML"),
        ("  podTemplate: &a {spec: *a}", "-:7: this anchor contains itself"),
        ("  podTemplate: {spec: {hostPID: true}}", "spec.hostPID reaches into the node"),
        (
            "  podTemplate: {spec: {containers: [{name: engine, args: [--port=1]}]}}",
            "-:7: spec.podTemplate: in the engine's args, llmscaler sets the host and the port",
        ),
        ("  engine:\n    type: vllm\n    args: [--port=1]", "-:9: spec.engine: engine.args:"),
        ("  replicas:\xa02\n  paused: true", "no-break spaces"),
        ("---\njust words", "-:8: this document has no kind"),
        ("---\nkind: LlmDeployment", "-:8: kind: must be LLMDeployment"),
    ],
)
def test_a_fault_is_named_with_its_line(added, words):
    assert words in refusal(f"{PLAIN}{added}\n")


def test_what_is_not_a_manifest_is_refused():
    assert "there is no LLMDeployment" in refusal(yaml.safe_dump(OTHER))
    assert "-:7: this is not utf-8" in refusal(f"{PLAIN}# café".encode("latin-1"))
    assert "-:2: not valid JSON" in refusal('{"kind":\n}')
    assert "cannot read nowhere.yaml: No such file" in render("nowhere.yaml").stderr


def test_text_that_only_looks_like_a_date_or_a_time_stays_text():
    [*_, pod] = rendered("-", stdin=PLAIN + "  engine: {args: [--dates, 2025-01-31, 12:30]}")
    assert pod["spec"]["containers"][0]["command"][-2:] == ["2025-01-31", "12:30"]


def test_a_size_is_laid_out_as_engines_and_followers():
    spec = "  replicas: 5\n  elastic: {maxRanksPerEngine: 3}"
    pods = [each for each in rendered("-", stdin=PLAIN + spec) if each["kind"] == "Pod"]
    roles = [pod["metadata"]["labels"]["llmscaler.dev/role"] for pod in pods]
    assert roles == ["leader", "follower", "follower", "leader", "follower"]


def test_the_pdb_counts_the_pods_of_each_engine():
    spec = "  replicas: 6\n  elastic: {maxRanksPerEngine: 3, ranksPerPod: 2}"
    objects = rendered("-", stdin=PLAIN + spec)
    [pdb] = (each for each in objects if each["kind"] == "PodDisruptionBudget")
    assert (sum(each["kind"] == "Pod" for each in objects), pdb["spec"]["minAvailable"]) == (4, 3)


def test_every_rule_of_the_crd_is_evaluated(monkeypatch):
    root, evaluated, holds = crd.root_schema(), set(), admission.holds
    monkeypatch.setattr(admission, "holds", lambda r, value: evaluated.add(r) or holds(r, value))
    spec = """\
  engine: {args: [--seed=1], extraPaths: [/a]}
  gpu: {perRank: 1}
  elastic: {}
  autoscaling: {maxReplicas: 4}
  routers: [{type: sglang, service: router}]
"""
    result = render("-", stdin=PLAIN + spec)
    assert (result.exit_code, "only the API server" in result.stderr) == (0, False), result.stderr
    fields = [root, *(field for _, field in crd.fields(root))]
    schemas = fields + [each.get("items", {}) for each in fields]
    rules = (rule for each in schemas for rule in each.get("x-kubernetes-validations", []))
    assert evaluated == {each["rule"] for each in rules}


def test_a_rule_beyond_its_cel_is_owned_up_to(monkeypatch):
    root = crd.root_schema()
    root["x-kubernetes-validations"] = [{"rule": "isURL(self.kind)", "message": "it is a URL"}]
    monkeypatch.setattr(crd, "root_schema", lambda: root)
    assert "only the API server checks that it is a URL" in render("-", stdin=PLAIN).stderr


def test_the_field_reference_is_not_stale():
    assert (ROOT / "docs/reference.md").read_text() == reference(), "run `make crds`"
