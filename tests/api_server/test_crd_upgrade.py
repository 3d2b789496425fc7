"""The chart's CRD through Helm's upgrades, under another group so that no other test is hurt."""

import json
import shutil

import pytest

from e2e.cluster.tools import helm_3
from tests.api_server.rig import CHART, RefusedError, helm


@pytest.mark.parametrize("major", [3, 4])
def test_a_crd_that_helm_did_not_own_is_adopted_then_upgraded_and_kept(api, tmp_path, major):
    group, chart = f"{api.namespace}.example.com", tmp_path / "chart"
    crd = (CHART / "files/llmdeployments.yaml").read_text().replace("llmscaler.dev", group)
    crd = crd.replace("    - llm\n", "    - other\n").replace("llmdeployment", "other")
    for folder in ("crds", "files", "templates"):
        (chart / folder).mkdir(parents=True)
    shutil.copy(CHART / "Chart.yaml", chart)

    def run(*arguments):
        scope = (f"--namespace={api.namespace}", f"--kubeconfig={api.kubeconfig}")
        helm(*arguments, *scope, program=helm_3() if major == 3 else None)

    def release(folder, column):
        (chart / folder / "llmdeployments.yaml").write_text(crd.replace("Up-to-date", column))

    def installed():
        return api.get("crd", f"others.{group}")

    release("crds", "First")
    run("install", "release", chart)
    uid = installed()["metadata"]["uid"]

    shutil.rmtree(chart / "crds")
    shutil.copy(CHART / "templates/crd.yaml", chart / "templates")
    release("files", "Second")
    with pytest.raises(RefusedError, match="invalid ownership metadata"):
        run("upgrade", "release", chart)
    run("upgrade", "release", chart, "--take-ownership", *["--force-conflicts"] * (major == 4))
    assert "Second" in json.dumps(installed()["spec"])

    release("files", "Third")
    run("upgrade", "release", chart)
    run("uninstall", "release")
    assert "Third" in json.dumps(installed()["spec"])
    run("install", "release", chart)
    assert installed()["metadata"]["uid"] == uid
    api.run("delete", "crd", f"others.{group}", "--wait=false")
