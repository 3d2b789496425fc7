"""The real command, run as a user runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml
from typer.testing import CliRunner

from llmscaler.cli.main import app
from tests.api_server.rig import wait_for

LLMSCALER = Path(sys.executable).with_name("llmscaler")


def environment(**extra):
    return {k: v for k, v in os.environ.items() if not k.startswith("KUBERNETES_")} | extra


def start(api, *arguments, kubeconfig=None):
    scope = ("--kubeconfig", kubeconfig or api.kubeconfig, "--namespace", api.namespace)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([LLMSCALER, *arguments, *scope], env=environment(), text=True, **pipes)


def finish(process, code=0):
    try:
        output, _ = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == code, output
    return output


def run(api, *arguments, code=0, kubeconfig=None):
    """In this process, which saves a second each time."""
    scope = ("--kubeconfig", str(kubeconfig or api.kubeconfig), "--namespace", api.namespace)
    result = CliRunner().invoke(app, [*arguments, *scope], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def account(api, folder, verbs, resources):
    """A kubeconfig with only these rights, and only in the test's namespace."""
    api.run("create", "serviceaccount", "user")
    api.run("create", "role", "user", f"--verb={verbs}", f"--resource={resources}")
    subject = f"--serviceaccount={api.namespace}:user"
    api.run("create", "rolebinding", "user", "--role=user", subject)
    # The authorizer learns of the binding from a watch.
    right = (verbs.split(",")[0], resources.split(",")[0])
    user = f"--as=system:serviceaccount:{api.namespace}:user"
    wait_for(lambda: api.refusal("auth", "can-i", *right, user) is None)
    config = yaml.safe_load(api.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": api.run("create", "token", "user").strip()}
    (folder / "kubeconfig").write_text(json.dumps(config))
    return folder / "kubeconfig"
