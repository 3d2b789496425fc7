"""Finds the API server and our credentials, in the pod or in a kubeconfig."""

import asyncio
import base64
import json
import os
import sys
from pathlib import Path
from typing import Any

import yaml
from kubernetes.aio import client, config
from kubernetes.aio.config import exec_provider, kube_config

from llmscaler.kube.kubeconfig import Access

OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class LoginError(Exception):
    """There are no credentials to use."""


async def log_in(access: Access, settings: client.Configuration) -> str:
    """Fills in the settings, and returns the default namespace."""
    try:
        if access.in_cluster:
            config.load_incluster_config(settings)
            return (await asyncio.to_thread(OWN_NAMESPACE.read_text)).strip()
        if not (files := access.files()):
            raise LoginError(f"there is no kubeconfig at {access.paths}")
        if not (context := access.context_name()):
            raise LoginError(f"{access.paths} has no current context: name one with --context")
        merged = kube_config.KubeConfigMerger(os.pathsep.join(map(str, files))).config
        loader = _Loader(merged, context, config_base_path=None)
        await loader.load_and_set(settings)
    except (yaml.YAMLError, AttributeError, LookupError, TypeError) as error:
        # Their text could quote a credential.
        raise LoginError(f"{access.paths} is not a kubeconfig") from error
    except (config.ConfigException, OSError) as error:
        raise LoginError(f"cannot log in: {error}") from error
    return str(loader.current_context["context"].get("namespace") or "default")


class _Loader(kube_config.KubeConfigLoader):  # type: ignore[misc]
    async def load_from_exec_plugin(self) -> bool:
        """The library's own hides a plugin's prompts, and after a failure goes on as nobody."""
        status = await _run_plugin(exec_provider.ExecProvider(self._user["exec"]))
        if "token" in status:
            self.token = f"Bearer {status['token']}"
        else:
            for part in ("Certificate", "Key"):
                pem = status[f"client{part}Data"].encode()
                self._user.value[f"client-{part.lower()}-data"] = base64.b64encode(pem).decode()
        return True


async def _run_plugin(plugin: Any) -> Any:
    spec = {"interactive": sys.stderr.isatty()}
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    process = await asyncio.create_subprocess_exec(
        *plugin.args,
        env=plugin.env | {"KUBERNETES_EXEC_INFO": json.dumps(request)},
        stdout=asyncio.subprocess.PIPE,
    )
    output, _ = await process.communicate()
    failure = f"cannot log in: the credential plugin {plugin.args[0]}"
    if process.returncode:
        raise LoginError(f"{failure} exited with status {process.returncode}")
    try:
        return json.loads(output)["status"]
    except (ValueError, LookupError, TypeError):
        raise LoginError(f"{failure} printed no credential") from None
