"""Generates the CustomResourceDefinition from the models."""

import json
from collections.abc import Iterator

import yaml
from pydantic import BaseModel

from llmscaler.api import names
from llmscaler.api.base import Json, rules
from llmscaler.api.spec import Spec
from llmscaler.api.status import Status

# A pod's name is this plus two suffixes, and it must fit a host name.
MAX_NAME_LENGTH = 50


def render() -> str:
    header = "# Generated from operator/llmscaler/api by `make crds`. Do not edit.\n"
    # Through JSON, so that a default that appears twice is written twice, not as a YAML alias.
    return header + yaml.safe_dump(json.loads(json.dumps(definition())), sort_keys=False, width=100)


def definition() -> Json:
    version = {
        "name": names.VERSION,
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "additionalPrinterColumns": _columns(),
        "schema": {"openAPIV3Schema": root_schema()},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names.PLURAL}.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": names.KIND,
                "plural": names.PLURAL,
                "singular": names.KIND.lower(),
                "shortNames": ["llm"],
            },
            "versions": [version],
        },
    }


def fields(schema: Json, path: str = "") -> Iterator[tuple[str, Json]]:
    """Every field under a schema, parents first, with a path such as `spec.routers[].port`."""
    if "items" in schema:
        yield from fields(schema["items"], f"{path}[]")
    for name, field in schema.get("properties", {}).items():
        below = f"{path}.{name}" if path else name
        yield below, field
        yield from fields(field, below)


def missing_fields(ours: Json, installed: Json) -> list[str]:
    """The paths that our definition has and an installed one lacks, parents first."""
    known = set(_paths(installed))
    return [path for path in _paths(ours) if path not in known]


def _paths(definition: Json) -> list[str]:
    versions = (each for each in definition["spec"]["versions"] if each["name"] == names.VERSION)
    return [path for each in versions for path, _ in fields(each["schema"]["openAPIV3Schema"])]


def _columns() -> list[Json]:
    def column(name: str, kind: str, path: str, **extra: int) -> Json:
        return {"name": name, "type": kind, "jsonPath": path, **extra}

    return [
        column("Model", "string", ".spec.model"),
        column("Desired", "integer", ".status.desiredReplicas"),
        column("Ready", "integer", ".status.readyReplicas"),
        column("Up-to-date", "integer", ".status.updatedReplicas"),
        column("Status", "string", '.status.conditions[?(@.type=="Ready")].reason'),
        column(
            "GPUs", "string", '.status.conditions[?(@.type=="GPUsReleased")].reason', priority=1
        ),
        column("URL", "string", ".status.url", priority=1),
        column("Message", "string", '.status.conditions[?(@.type=="Ready")].message', priority=1),
        column("Age", "date", ".metadata.creationTimestamp"),
    ]


def root_schema() -> Json:
    return {
        "type": "object",
        "description": "A language model served at a size that can change without losing requests.",
        "required": ["spec"],
        "properties": {
            "spec": _schema_of(Spec),
            # Until the operator has seen the resource, kstatus must not read it as current.
            "status": {**_schema_of(Status), "default": {"observedGeneration": -1}},
        },
        **rules(
            (
                f"self.metadata.name.size() <= {MAX_NAME_LENGTH}"
                " && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')",
                f"metadata.name also names a Service and pods: use at most {MAX_NAME_LENGTH} "
                "lower-case letters, digits and dashes, starting with a letter",
            )
        ),
    }


def _schema_of(model: type[BaseModel]) -> Json:
    schema = model.model_json_schema()
    return _structural(schema, schema.pop("$defs"))


def _structural(schema: Json, definitions: Json) -> Json:
    """Rewrite JSON Schema in the subset that Kubernetes accepts: no references, no unions."""
    node = {key: value for key, value in schema.items() if key != "title" and value is not None}
    if choices := [each for each in node.pop("anyOf", []) if each.get("type") != "null"]:
        # Kubernetes has no type for a quantity that may be written 0.5.
        single = choices[0] if len(choices) == 1 else {"x-kubernetes-preserve-unknown-fields": True}
        return _structural({**single, **node}, definitions)
    if reference := node.pop("$ref", None):
        return _structural({**definitions[reference.rpartition("/")[2]], **node}, definitions)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if node.get("additionalProperties") is True:
        del node["additionalProperties"]
        node["x-kubernetes-preserve-unknown-fields"] = True
    for key in {"items", "additionalProperties"} & node.keys():
        node[key] = _structural(node[key], definitions)
    if "properties" in node:
        node["properties"] = {
            name: _property(child, definitions, required=name in node.get("required", ()))
            for name, child in node["properties"].items()
        }
    return node


def _property(schema: Json, definitions: Json, *, required: bool) -> Json:
    """A section's defaults apply only if it has a default itself, which must pass its rules."""
    node = _structural(schema, definitions)
    if "$ref" in schema and not required:
        own = node["properties"].items()
        node["default"] = {name: field["default"] for name, field in own if "default" in field}
    return node
