import json
import os
import subprocess
import sys
import time
from pathlib import Path

import yaml

from e2e.cluster.tools import tools

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/llmscaler"


class RefusedError(Exception):
    pass


def wait_for(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.1)
    return result


class Api:
    def __init__(self, kubeconfig, namespace):
        self.kubeconfig, self.namespace = kubeconfig, namespace

    def run(self, *arguments, stdin=None):
        scope = ("--kubeconfig", self.kubeconfig, "--namespace", self.namespace)
        command = [tools() / "kubectl", *scope, *arguments]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True)
        if result.returncode:
            raise RefusedError(result.stderr or result.stdout)
        return result.stdout

    def refusal(self, *arguments, stdin=None):
        try:
            self.run(*arguments, stdin=stdin)
        except RefusedError as error:
            return str(error)
        return None

    def get(self, *what):
        return json.loads(self.run("get", *what, "--ignore-not-found", "--output=json") or "{}")

    def deploy(self, name="llm", **spec):
        head = {"apiVersion": "llmscaler.dev/v1alpha1", "kind": "LLMDeployment"}
        body = {**head, "metadata": {"name": name}, "spec": {"model": "m", **spec}}
        return json.loads(self.run("apply", "-f", "-", "--output=json", stdin=json.dumps(body)))

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.get("pods").get("items", [])}

    def holding(self, kind, name="llm"):
        conditions = self.get("llm", name)["status"].get("conditions", [])
        return next((c for c in conditions if c["type"] == kind and c["status"] == "True"), None)


def helm(*arguments, program=None):
    result = subprocess.run(
        [program or tools() / "helm", *arguments], capture_output=True, text=True
    )
    if result.returncode:
        raise RefusedError(result.stderr or result.stdout)
    return result.stdout


def rendered(*options, namespace="llmscaler"):
    text = helm("template", "llmscaler", CHART, f"--namespace={namespace}", *options)
    return {
        (each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each
    }


def settings_of(objects):
    return yaml.safe_load(objects["ConfigMap", "llmscaler"]["data"]["settings.yaml"])


class Operator:
    """The real command, with the chart's settings and no more than its service account's rights."""

    def __init__(self, kubeconfig, folder, namespace="llmscaler", server=None):
        self.folder, self.namespace = folder, namespace
        self.token = Api(kubeconfig, namespace).run("create", "token", "llmscaler").strip()
        config = yaml.safe_load(kubeconfig.read_text())
        config["users"][0]["user"] = {"token": self.token}
        if server:
            config["clusters"][0]["cluster"]["server"] = server
        (folder / "kubeconfig").write_text(json.dumps(config))

    def start(self, *values, port=None):
        options = [f"--set={value}" for value in values]
        settings = settings_of(rendered(*options, namespace=self.namespace))
        (self.folder / "settings.yaml").write_text(json.dumps({**settings, "healthPort": port}))
        command = [Path(sys.executable).with_name("llmscaler"), "operator"]
        env = {k: v for k, v in os.environ.items() if not k.startswith("KUBERNETES_")}
        self.process = subprocess.Popen(
            [*command, "--config", self.folder / "settings.yaml"],
            env=env | {"KUBECONFIG": str(self.folder / "kubeconfig")},
        )

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()
