"""What every command shares: its logs, its start-up, and its choice of cluster."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from llmscaler.cli.main import app
from llmscaler.kube.client import Kube
from llmscaler.kube.kubeconfig import Access
from tests.api_server.cli import environment

CRASHING = """
import logging, warnings
from llmscaler.cli.runner import as_service
async def main():
    logging.getLogger("part").info("two\\nlines of %s", "text")
    warnings.warn("careful")
    raise RuntimeError("boom")
as_service(main)
"""


def python(script, **variables):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True)


def test_json_logs_are_json_to_the_last_line():
    result = python(CRASHING, LLMSCALER_LOG_FORMAT="json")
    said, warned, crashed = map(json.loads, result.stderr.splitlines())
    assert said.pop("time").endswith("+00:00")
    assert said == {"level": "info", "logger": "part", "message": "two\nlines of text"}
    assert "careful" in warned["message"]
    assert (crashed["exception"].splitlines()[-1], result.returncode) == ("RuntimeError: boom", 1)


def test_a_sidecar_loads_nothing_that_only_other_commands_need():
    script = "import sys, llmscaler.cli.main, llmscaler.sidecar.main; print(*sys.modules)"
    loaded = set(python(script).stdout.split())
    assert "llmscaler.sidecar.proxy" in loaded
    assert loaded & {"kubernetes", "kopf", "yaml", "celpy", "llmscaler.controller"} == set()


def kubeconfig(path, name):
    cluster = {"name": name, "cluster": {"server": f"http://127.0.0.1:1/{name}"}}
    context = {"name": name, "context": {"cluster": name, "namespace": f"in-{name}"}}
    body = {"current-context": name, "clusters": [cluster], "contexts": [context]}
    (path / name).write_text(json.dumps(body))
    return str(path / name)


@pytest.mark.parametrize(("context", "chosen"), [(None, "first"), ("second", "second")])
async def test_of_several_kubeconfigs_the_first_names_the_context(tmp_path, context, chosen):
    (tmp_path / "empty").touch()
    files = [f"{tmp_path}/empty", kubeconfig(tmp_path, "first"), kubeconfig(tmp_path, "second")]
    async with Kube.connect(Access(":".join(files), context)) as kube:
        assert (await kube.credentials())["server"].endswith(chosen)
        assert kube.namespace == f"in-{chosen}"


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "there is no kubeconfig at"), ("{", "is not a kubeconfig"), ("a: b", "no current")],
)
def test_a_bad_kubeconfig_is_named_and_nothing_else_is_tried(tmp_path, content, words):
    if content:
        (tmp_path / "config").write_text(content)
    command = ["status", f"--kubeconfig={tmp_path}/config"]
    result = CliRunner().invoke(app, command, env={"KUBERNETES_SERVICE_HOST": "127.0.0.1"})
    assert (result.exit_code, words in result.stderr) == (1, True), result.output


@pytest.mark.parametrize(
    ("script", "words"),
    [("echo Sign in at the portal >&2; exit 3", "exited with status 3"), ("true", "no credential")],
)
def test_a_credential_plugin_is_heard_and_its_failure_ends_the_command(
    tmp_path, capfd, script, words
):
    config = json.loads(Path(path := kubeconfig(tmp_path, "cloud")).read_text())
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh"}
    config["users"] = [{"name": "me", "user": {"exec": plugin | {"args": ["-c", script]}}}]
    config["contexts"][0]["context"]["user"] = "me"
    Path(path).write_text(json.dumps(config))
    result = CliRunner().invoke(app, ["status", f"--kubeconfig={path}"])
    assert (result.exit_code, words in result.stderr) == (1, True), result.output
    assert ("Sign in" in capfd.readouterr().err) == ("Sign in" in script)
