"""Files that other projects' programs run."""

import json

import pytest
import yaml

from e2e.cluster.cache import PROJECT
from e2e.cluster.processes import run
from llmscaler.plan.status import conditions


def test_the_workflows_pass_actionlint(programs):
    workflows = list((PROJECT / ".github/workflows").iterdir())
    assert workflows
    assert run(programs / "actionlint", *workflows) == ""


def lua(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name} = {lua(each)}" for name, each in value.items()) + "}"
    return "{" + ", ".join(map(lua, value)) + "}" if isinstance(value, list) else json.dumps(value)


def status(standing, reason, generation=2):
    released = conditions.gpus_released([], [])
    claims = [released, *conditions.main_conditions(standing, reason, "why")]
    return {"observedGeneration": generation, "conditions": [vars(each) for each in claims]}


@pytest.mark.parametrize(
    ("observed", "expected"),
    [
        (status("Ready", "Serving"), "Healthy why"),
        (status("Ready", "Sleeping"), "Healthy why"),
        (status("Reconciling", "RollingOut"), "Progressing why"),
        (status("Stalled", "ImagePull"), "Degraded why"),
        (status("Stalled", "Paused"), "Suspended why"),
        (status("Ready", "Serving", generation=1), "Progressing waiting for the operator"),
        ({"observedGeneration": -1}, "Progressing waiting for the operator"),
        (None, "Progressing waiting for the operator"),
    ],
)
def test_the_argo_cd_health_check(programs, observed, expected):
    patch = yaml.safe_load((PROJECT / "examples/argocd/health.yaml").read_text())
    check = patch["data"]["resource.customizations.health.llmscaler.dev_LLMDeployment"]
    body = {"metadata": {"generation": 2}} | ({"status": observed} if observed else {})
    # Argo CD leaves most of the standard library out.
    script = f"""
        local check = setfenv(function() {check} end, {{obj = {lua(body)}, ipairs = ipairs}})
        io.write(check().status, " ", check().message)
    """
    assert run(programs / "lua", "-e", script) == expected
