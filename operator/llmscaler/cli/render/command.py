"""From files to objects. Nothing is printed unless every LLMDeployment is valid."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import typer
import yaml
from pydantic import ValidationError

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.spec import Spec
from llmscaler.cli.render import documents
from llmscaler.cli.render.admission import Admission
from llmscaler.cli.render.documents import Document, Location
from llmscaler.cli.render.objects import objects
from llmscaler.cli.runner import CommandError
from llmscaler.manifests.host_access import host_access
from llmscaler.manifests.params import PodSettings
from llmscaler.manifests.warnings import spec_warnings

HOST_ACCESS = "the chart's allowHostAccess: pass that installation's settings as --config"
LEFT_TO_THE_CLUSTER = (
    "only a cluster checks the fields inside podTemplate, valueFrom and networkPolicy.clients, "
    "quantities, quotas and admission policies"
)
CLAIMS_ARE_LOOKED_UP = (
    "a claim in podTemplate takes the place of the GPU limit if its class is a GPU's, which is "
    "seen here only if its template is among these files"
)


@dataclass(frozen=True)
class Manifest:
    document: Document
    metadata: Json
    spec: Spec
    # The objects of other kinds that were read with it.
    beside: list[Json]


def render(files: list[str], namespace: str, settings: PodSettings, *, as_json: bool) -> None:
    manifests, notes = read_manifests(files, settings)
    rendered = [
        body
        for each in manifests
        for body in objects(
            each.metadata.get("namespace") or namespace,
            each.metadata["name"],
            each.spec,
            settings,
            each.beside,
        )
    ]
    typer.echo(_dump(rendered, as_json), nl=False)
    for each in manifests:
        for warning in spec_warnings(each.spec, settings.template):
            typer.echo(f"warning: {_located(each.document, ('spec',), warning)}", err=True)
    if any(each["spec"].get("resourceClaims") for each in rendered if "spec" in each):
        notes.append(CLAIMS_ARE_LOOKED_UP)
    for note in dict.fromkeys([LEFT_TO_THE_CLUSTER, *notes]):
        typer.echo(f"note: {note}", err=True)


def read_manifests(
    files: list[str], settings: PodSettings | None
) -> tuple[list[Manifest], list[str]]:
    """With notes on what was not checked. Raises unless all are valid."""
    found = [each for file in files for each in documents.read(file, content_of(file))]
    ours = [each for each in found if _is_ours(each)]
    if not ours:
        raise CommandError(f"there is no {names.KIND} in {', '.join(files)}")
    beside = [each.body for each in found if each.body["kind"] != names.KIND]
    manifests, errors, notes = [], [], []
    for document in ours:
        admission = Admission()
        body = admission.admit(document.body)
        errors += [_located(document, at, message) for at, message in admission.errors]
        notes += [f"only the API server checks that {each}" for each in admission.unchecked]
        if admission.errors:
            continue
        try:
            spec = Spec.model_validate(body["spec"])
        except ValidationError as error:
            errors += [_located(document, ("spec", *e["loc"]), e["msg"]) for e in error.errors()]
            continue
        is_checked = settings and not settings.allow_host_access
        if is_checked and (paths := list(host_access(spec.pod_template))):
            message = f"{', '.join(paths)} reaches into the node, which takes {HOST_ACCESS}"
            errors.append(_located(document, ("spec", "podTemplate"), message))
        manifests.append(Manifest(document, body["metadata"], spec, beside))
    if errors:
        raise CommandError("\n".join(errors))
    if others := sorted({each["kind"] for each in beside}):
        notes.append(f"other kinds were passed over: {', '.join(others)}")
    return manifests, notes


def content_of(file: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {file}: {error.strerror}") from error


def _is_ours(document: Document) -> bool:
    body = document.body
    if not isinstance(body, dict) or not isinstance(kind := body.get("kind"), str):
        raise CommandError(f"{document.where()}: this document has no kind")
    version = str(body.get("apiVersion"))
    if kind.lower() != names.KIND.lower() and not version.startswith(f"{names.GROUP}/"):
        return False
    for field, right in (("kind", names.KIND), ("apiVersion", names.API_VERSION)):
        if body.get(field) != right:
            raise CommandError(_located(document, (field,), f"must be {right}"))
    return True


def _located(document: Document, at: Location, message: str) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in at)
    # A rule belongs to a section, and its message may begin with the field that is at fault.
    named = re.match(r"[a-z]+(\.\w+)+", message)
    below = [step for step in named[0].split(".") if step not in at] if named else []
    return ": ".join(filter(None, (document.where((*at, *below)), path.removeprefix("."), message)))


def _dump(rendered: list[Json], as_json: bool) -> str:
    in_order = [dict.fromkeys(("apiVersion", "kind")) | each for each in rendered]
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": in_order}, indent=2)
    if as_json:
        return f"{text}\n"
    # Through JSON, so that what appears twice is written twice, not as a YAML alias.
    return yaml.safe_dump_all(json.loads(text)["items"], sort_keys=False, explicit_start=True)
