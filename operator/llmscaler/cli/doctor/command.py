"""Runs the checks, and prints their results."""

import re
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

import yaml
from pydantic import ValidationError
from rich.text import Text

from llmscaler.api import crd, names
from llmscaler.api.base import Json, explain
from llmscaler.api.spec import Spec
from llmscaler.cli import output
from llmscaler.cli.doctor import gpus
from llmscaler.cli.doctor.base import CheckResult, Installation
from llmscaler.cli.options import Format
from llmscaler.cli.runner import CommandError
from llmscaler.kube import kinds, leader_election
from llmscaler.kube.client import Kube, KubeError, or_none
from llmscaler.manifests.warnings import spec_warnings

# Native sidecars are on by default from here.
OLDEST_KUBERNETES = (1, 29)
OPERATOR = f"{names.PART_OF_LABEL}={names.PART_OF},{names.COMPONENT_LABEL}=operator"

COLOURS = {"ok": "green", "warn": "yellow", "fail": "red", "unknown": "dim"}


async def doctor(kube: Kube, namespace: str | None, output_format: Format) -> None:
    results = await Doctor(kube, namespace).run()
    if output_format is Format.JSON:
        output.show_json({"items": [asdict(each) for each in results]})
    else:
        table = output.table()
        table.add_column(no_wrap=True)
        table.add_column(no_wrap=True, style="bold")
        for each in results:
            table.add_row(Text(each.result, COLOURS[each.result]), each.check, each.message)
        output.show(table)
    if failed := [each.check for each in results if each.result == "fail"]:
        raise CommandError(f"these checks failed: {', '.join(failed)}")


@dataclass
class Doctor:
    kube: Kube
    namespace: str | None
    # None until the operator's check has run, and if it could not.
    installations: list[Installation] | None = None

    async def run(self) -> list[CheckResult]:
        checks: dict[str, Callable[[], AsyncIterator[CheckResult]]] = {
            "kubelets": self._kubelets,
            "CRD": self._crd,
            "operator": self._operator,
            "GPU evidence": lambda: gpus.check_sources(self.kube, self.installations),
            gpus.DRIVER_CHECK: lambda: gpus.check_drivers(self.kube),
            "metrics API": self._metrics_api,
            "LLMDeployments": self._specs,
        }
        # If this one cannot be asked, nothing can.
        results = [_kubernetes(await self.kube.read("/version"))]
        for name, check in checks.items():
            try:
                results += [each async for each in check()]
            except KubeError as error:
                results.append(CheckResult("unknown", name, str(error)))
        return results

    async def _kubelets(self) -> AsyncIterator[CheckResult]:
        """They may be three releases behind the control plane."""
        for node in (await self.kube.list(kinds.NODES))[0]:
            version = node.get("status", {}).get("nodeInfo", {}).get("kubeletVersion")
            if version and (found := _kubernetes({"gitVersion": version})).result != "ok":
                yield CheckResult("fail", f"node {node['metadata']['name']}", found.message)

    async def _crd(self) -> AsyncIterator[CheckResult]:
        ours = crd.definition()
        installed = await or_none(self.kube.get(kinds.CRDS, None, ours["metadata"]["name"]))
        if installed is None:
            yield CheckResult("fail", "CRD", "is not installed: install the chart")
        elif missing := sorted(crd.missing_fields(ours, installed)):
            listed = ", ".join(missing[:3]) + ", ..." * (len(missing) > 3)
            yield CheckResult("warn", "CRD", f"is older than this command, and lacks {listed}")
        else:
            yield CheckResult("ok", "CRD", f"serves {names.API_VERSION} with every field")

    async def _operator(self) -> AsyncIterator[CheckResult]:
        maps, _ = await self.kube.list(kinds.CONFIG_MAPS, self.namespace, OPERATOR)
        self.installations = []
        for each in maps:
            if text := each.get("data", {}).get("settings.yaml"):
                try:
                    self.installations.append(Installation.model_validate(yaml.safe_load(text)))
                except (yaml.YAMLError, ValidationError):
                    name = each["metadata"]["name"]
                    yield CheckResult("warn", "operator", f"ConfigMap {name} cannot be read")
        # One that was started by hand has a Lease and nothing else.
        local = Installation(namespace=self.namespace or "llmscaler")
        for installation in self.installations or [local]:
            yield await self._leader(installation)

    async def _leader(self, installation: Installation) -> CheckResult:
        namespace, name = installation.namespace, installation.name
        lease = await or_none(self.kube.get(kinds.LEASES, namespace, name))
        spec = lease["spec"] if lease else {}
        if holder := spec.get("holderIdentity"):
            age = datetime.now(UTC) - datetime.fromisoformat(spec["renewTime"])
            # Generous, since this clock is not the cluster's.
            if age.total_seconds() < 4 * leader_election.DURATION_SECONDS:
                leader = holder.rpartition("_")[0]
                return CheckResult("ok", "operator", f"{leader} leads, in namespace {namespace}")
        advice = f"see `kubectl get pods -n {namespace}`"
        return CheckResult("fail", "operator", f"none holds the Lease {namespace}/{name}: {advice}")

    async def _metrics_api(self) -> AsyncIterator[CheckResult]:
        group = names.METRICS_GROUP
        services, _ = await self.kube.list(kinds.API_SERVICES)
        servers = [each for each in services if each["spec"].get("group") == group]
        owners = sorted({_backend(each) for each in servers})
        down = [each for each in servers if not _available(each)]
        if len(owners) > 1:
            problem = f"{' and '.join(owners)} both serve {group}, and an HPA asks one"
            yield CheckResult("fail", "metrics API", f"{problem}: turn off one of them")
        for each in down:
            problem = f"{each['metadata']['name']} of {_backend(each)} does not answer"
            yield CheckResult(
                "fail", "metrics API", f"{problem}, so no namespace finishes deleting"
            )
        if not owners:
            yield CheckResult("ok", "metrics API", "none: only an HPA on requests would need one")
        elif len(owners) == 1 and not down:
            yield CheckResult("ok", "metrics API", f"{owners[0]} alone serves {group}")

    async def _specs(self) -> AsyncIterator[CheckResult]:
        for installation in self.installations or [Installation(namespace="llmscaler")]:
            found, _ = await self.kube.list(kinds.LLM_DEPLOYMENTS, installation.watch_namespace)
            for body in found:
                check = "llm {namespace}/{name}".format_map(body["metadata"])
                try:
                    spec = Spec.model_validate(body["spec"])
                except ValidationError as error:
                    yield CheckResult("warn", check, explain(error))
                    continue
                for warning in spec_warnings(spec, installation.pods.get("template") or {}):
                    yield CheckResult("warn", check, warning)


def _kubernetes(version: Json) -> CheckResult:
    name = version["gitVersion"]
    if tuple(map(int, re.findall(r"\d+", name)[:2])) >= OLDEST_KUBERNETES:
        return CheckResult("ok", "Kubernetes", name)
    oldest = ".".join(map(str, OLDEST_KUBERNETES))
    return CheckResult("fail", "Kubernetes", f"{name} has no native sidecars: upgrade to {oldest}")


def _backend(api_service: Json) -> str:
    service = api_service["spec"].get("service")
    return "{namespace}/{name}".format_map(service) if service else "the API server"


def _available(api_service: Json) -> bool:
    conditions = api_service.get("status", {}).get("conditions", [])
    return any(each["type"] == "Available" and each["status"] == "True" for each in conditions)
