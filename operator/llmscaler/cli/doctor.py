"""`llmscaler doctor`: whether this cluster is fit for llmscaler. It only reads."""

import re
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from http import HTTPStatus

import yaml
from pydantic import ValidationError
from rich.text import Text

from llmscaler.api import crd, names
from llmscaler.api.base import Json, explain
from llmscaler.api.spec import Spec
from llmscaler.cli import drivers, screen
from llmscaler.cli.errors import CommandError
from llmscaler.cli.finding import Finding
from llmscaler.cli.gpu_nodes import Installation, gpu_findings
from llmscaler.cli.options import Format
from llmscaler.cli.spec_warnings import spec_warnings
from llmscaler.kube import kinds, leader_election
from llmscaler.kube.client import Kube, KubeError

# Native sidecars are on by default from here.
OLDEST_KUBERNETES = (1, 29)
OPERATOR = f"{names.PART_OF_LABEL}={names.PART_OF},{names.COMPONENT_LABEL}=operator"

COLOURS = {"ok": "green", "warn": "yellow", "fail": "red", "unknown": "dim"}


async def doctor(kube: Kube, namespace: str | None, output: Format) -> None:
    findings = await Examination(kube, namespace).run()
    if output is Format.JSON:
        screen.show_json({"items": [asdict(each) for each in findings]})
    else:
        table = screen.table()
        table.add_column(no_wrap=True)
        table.add_column(no_wrap=True, style="bold")
        for each in findings:
            table.add_row(Text(each.result, COLOURS[each.result]), each.check, each.message)
        screen.show(table)
    if failed := [each.check for each in findings if each.result == "fail"]:
        raise CommandError(f"these checks failed: {', '.join(failed)}")


@dataclass
class Examination:
    kube: Kube
    namespace: str | None
    # None until the operator's check has run, and if it could not.
    installations: list[Installation] | None = None

    async def run(self) -> list[Finding]:
        checks: dict[str, Callable[[], AsyncIterator[Finding]]] = {
            "CRD": self._crd,
            "operator": self._operator,
            "GPU evidence": lambda: gpu_findings(self.kube, self.installations),
            drivers.CHECK: lambda: drivers.driver_findings(self.kube),
            "metrics API": self._metrics_api,
            "LLMDeployments": self._specs,
        }
        # If this one cannot be asked, nothing can.
        findings = [_kubernetes(await self.kube.read("/version"))]
        for name, check in checks.items():
            try:
                findings += [each async for each in check()]
            except KubeError as error:
                findings.append(Finding("unknown", name, str(error)))
        return findings

    async def _crd(self) -> AsyncIterator[Finding]:
        ours = crd.definition()
        try:
            installed = await self.kube.get(kinds.CRDS, None, ours["metadata"]["name"])
        except KubeError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            yield Finding("fail", "CRD", "is not installed: install the chart")
            return
        if missing := sorted(crd.missing_fields(ours, installed)):
            listed = ", ".join(missing[:3]) + ", ..." * (len(missing) > 3)
            yield Finding("warn", "CRD", f"is older than this command, and lacks {listed}")
        else:
            yield Finding("ok", "CRD", f"serves {names.API_VERSION} with every field")

    async def _operator(self) -> AsyncIterator[Finding]:
        maps, _ = await self.kube.list(kinds.CONFIG_MAPS, self.namespace, OPERATOR)
        self.installations = []
        for each in maps:
            if text := each.get("data", {}).get("settings.yaml"):
                try:
                    self.installations.append(Installation.model_validate(yaml.safe_load(text)))
                except (yaml.YAMLError, ValidationError):
                    name = each["metadata"]["name"]
                    yield Finding("warn", "operator", f"ConfigMap {name} cannot be read")
        # One that was started by hand has a Lease and nothing else.
        by_hand = Installation(namespace=self.namespace or "llmscaler")
        for installation in self.installations or [by_hand]:
            yield await self._leader(installation)

    async def _leader(self, installation: Installation) -> Finding:
        namespace, name = installation.namespace, installation.name
        try:
            spec = (await self.kube.get(kinds.LEASES, namespace, name))["spec"]
        except KubeError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            spec = {}
        if holder := spec.get("holderIdentity"):
            age = datetime.now(UTC) - datetime.fromisoformat(spec["renewTime"])
            # Generous, since this clock is not the cluster's.
            if age.total_seconds() < 4 * leader_election.DURATION_SECONDS:
                leader = holder.rpartition("_")[0]
                return Finding("ok", "operator", f"{leader} leads, in namespace {namespace}")
        advice = f"see `kubectl get pods -n {namespace}`"
        return Finding("fail", "operator", f"none holds the Lease {namespace}/{name}: {advice}")

    async def _metrics_api(self) -> AsyncIterator[Finding]:
        group = names.METRICS_GROUP
        services, _ = await self.kube.list(kinds.API_SERVICES)
        servers = [each for each in services if each["spec"].get("group") == group]
        owners = sorted({_backend(each) for each in servers})
        down = [each for each in servers if not _available(each)]
        if len(owners) > 1:
            problem = f"{' and '.join(owners)} both serve {group}, and an HPA asks one"
            yield Finding("fail", "metrics API", f"{problem}: turn off one of them")
        for each in down:
            problem = f"{each['metadata']['name']} of {_backend(each)} does not answer"
            yield Finding("fail", "metrics API", f"{problem}, so no namespace finishes deleting")
        if not owners:
            yield Finding("ok", "metrics API", "none: only an HPA on requests would need one")
        elif len(owners) == 1 and not down:
            yield Finding("ok", "metrics API", f"{owners[0]} alone serves {group}")

    async def _specs(self) -> AsyncIterator[Finding]:
        for installation in self.installations or [Installation(namespace="llmscaler")]:
            found, _ = await self.kube.list(kinds.LLM_DEPLOYMENTS, installation.watch_namespace)
            for body in found:
                check = "llm {namespace}/{name}".format_map(body["metadata"])
                try:
                    spec = Spec.model_validate(body["spec"])
                except ValidationError as error:
                    yield Finding("warn", check, explain(error))
                    continue
                for warning in spec_warnings(spec, installation.pods.get("template") or {}):
                    yield Finding("warn", check, warning)


def _kubernetes(version: Json) -> Finding:
    name = version["gitVersion"]
    if tuple(map(int, re.findall(r"\d+", name)[:2])) >= OLDEST_KUBERNETES:
        return Finding("ok", "Kubernetes", name)
    oldest = ".".join(map(str, OLDEST_KUBERNETES))
    return Finding("fail", "Kubernetes", f"{name} has no native sidecars: upgrade to {oldest}")


def _backend(api_service: Json) -> str:
    service = api_service["spec"].get("service")
    return "{namespace}/{name}".format_map(service) if service else "the API server"


def _available(api_service: Json) -> bool:
    conditions = api_service.get("status", {}).get("conditions", [])
    return any(each["type"] == "Available" and each["status"] == "True" for each in conditions)
