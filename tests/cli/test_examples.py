"""What the examples owe to someone who copies one."""

import subprocess
from pathlib import Path

import pytest
import yaml

from e2e.sim.engine.profile import DEFAULT
from llmscaler.api import names
from llmscaler.api.spec import Spec
from llmscaler.engines import ENGINES
from llmscaler.manifests.warnings import spec_warnings

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def specs(path):
    bodies = yaml.safe_load_all(path.read_text())
    return [Spec.model_validate(b["spec"]) for b in bodies if b.get("kind") == names.KIND]


FOR_REAL_GPUS = [p for p in EXAMPLES.rglob("*.yaml") if p.parent.name != "simulated" and specs(p)]


@pytest.mark.parametrize("path", sorted(FOR_REAL_GPUS), ids=lambda path: path.name)
def test_each_names_its_hardware_makes_requests_and_earns_no_warning(path):
    assert "# Hardware: " in path.read_text()
    for spec in specs(path):
        assert list(spec_warnings(spec, {})) == []
        assert spec.engine.resources.requests.keys() >= {"cpu", "memory"}


def test_the_readme_shows_the_minimal_example():
    shown = (ROOT / "README.md").read_text().partition("```yaml\n")[2].partition("```")[0]
    assert yaml.safe_load(shown) == yaml.safe_load((EXAMPLES / "minimal.yaml").read_text())


def test_the_default_vllm_is_the_release_that_resizing_is_tested_with():
    image = ENGINES["vllm"].default_image
    assert image.endswith(f":v{DEFAULT}")
    assert f"FROM {image}\n" in (EXAMPLES / "elastic/Dockerfile").read_text()


def test_the_ascend_command_sets_the_library_path_and_keeps_each_argument(tmp_path):
    for folder in ("ascend-toolkit", "nnal/atb"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "set_env.sh").write_text(f"export LD_LIBRARY_PATH+=:{folder}")
    (vllm := tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$LD_LIBRARY_PATH" "$@"')
    vllm.chmod(0o755)
    for spec in specs(EXAMPLES / "prefill-decode.yaml"):
        command = ENGINES["vllm"].command(spec.revision)
        output = subprocess.check_output(
            [word.replace("/usr/local/Ascend", str(tmp_path)) for word in command],
            env={"PATH": f"{tmp_path}:/usr/bin:/bin"},
            text=True,
        )
        path, *words = output.splitlines()
        assert path == ":ascend-toolkit:nnal/atb:/usr/local/lib"
        assert words == ["serve", *command[command.index(spec.model) :]]
