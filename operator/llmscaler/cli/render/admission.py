"""Checks an object against the CRD and fills in its defaults, as the API server would."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from typing import Any

from celpy import Environment, Runner
from celpy.adapter import json_to_cel
from celpy.evaluation import CELEvalError

from llmscaler.api import crd
from llmscaler.api.base import Json
from llmscaler.cli.render.documents import Location

_NOUNS = {
    "object": "a mapping",
    "array": "a list",
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}
_TYPES = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}

_TEXT = {"type": "string"}
_TEXTS = {"type": "object", "additionalProperties": _TEXT}
# A CRD leaves these to the API server.
_COMMON = {
    "apiVersion": _TEXT,
    "kind": _TEXT,
    "metadata": {
        "type": "object",
        "required": ["name"],
        "properties": {"name": _TEXT, "namespace": _TEXT, "labels": _TEXTS, "annotations": _TEXTS},
    },
}
_STORED_METADATA = {
    *("uid", "generation", "resourceVersion", "creationTimestamp", "managedFields"),
    *("finalizers", "ownerReferences", "generateName", "selfLink"),
    *("deletionTimestamp", "deletionGracePeriodSeconds"),
}


@dataclass
class Admission:
    errors: list[tuple[Location, str]] = field(default_factory=list)
    # The messages of rules that could not be evaluated here.
    unchecked: list[str] = field(default_factory=list)

    def admit(self, body: Json) -> Json:
        root = crd.root_schema()
        properties = _COMMON | {"spec": root["properties"]["spec"]}
        # What `kubectl get` adds is of no account when it is applied again.
        body = {name: value for name, value in body.items() if name != "status"}
        if isinstance(metadata := body.get("metadata"), dict):
            body["metadata"] = {k: v for k, v in metadata.items() if k not in _STORED_METADATA}
        schema = root | {"properties": properties, "required": ["metadata", "spec"]}
        admitted: Json = self._check(body, schema, ())
        return admitted

    def _check(self, value: Any, schema: Json, at: Location) -> Any:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if wrong := _wrong_type(value, schema):
            self.errors.append((at, wrong))
            return value
        before = len(self.errors)
        self.errors += [(at, each) for each in _out_of_bounds(value, schema)]
        if isinstance(value, list):
            items = schema.get("items", {})
            value = [self._check(each, items, (*at, i)) for i, each in enumerate(value)]
        elif isinstance(value, dict):
            value = self._check_fields(value, schema, at)
        # A rule takes for granted that what it reads is well formed.
        if len(self.errors) == before:
            self._check_rules(value, schema, at)
        return value

    def _check_fields(self, value: Json, schema: Json, at: Location) -> Json:
        if (known := schema.get("properties")) is None:
            others = schema.get("additionalProperties", {})
            kept = {
                str(name): each for name, each in value.items() if each is not None or not others
            }
            return {name: self._check(each, others, (*at, name)) for name, each in kept.items()}
        self.errors += [
            ((*at, str(name)), f"is not a field{_suggestion(str(name), known)}")
            for name in value
            if name not in known
        ]
        checked = {}
        for name, child in known.items():
            given = value.get(name)
            if (given := child.get("default") if given is None else given) is not None:
                checked[name] = self._check(given, child, (*at, name))
            elif name in schema.get("required", ()):
                self.errors.append(((*at, name), "is required"))
        return checked

    def _check_rules(self, value: object, schema: Json, at: Location) -> None:
        for each in schema.get("x-kubernetes-validations", []):
            try:
                if not holds(each["rule"], value):
                    self.errors.append((at, each["message"]))
            # A function that Kubernetes adds to CEL, or an integer of more than 64 bits.
            except (CELEvalError, ValueError):
                self.unchecked.append(each["message"])


def holds(rule: str, value: Any) -> bool:
    return bool(_compiled(rule).evaluate({"self": json_to_cel(value)}))


@cache
def _compiled(rule: str) -> Runner:
    environment = Environment()
    return environment.program(environment.compile(rule))


def _wrong_type(value: object, schema: Json) -> str | None:
    actual = "number" if isinstance(value, float) else _TYPES.get(type(value))
    if "type" in schema:
        allowed = [schema["type"], *["integer"] * (schema["type"] == "number")]
    else:
        return None if actual or value is None else "has no counterpart in JSON"
    if actual in allowed:
        return None
    wanted = _NOUNS[allowed[0]]
    if allowed[0] == "string" and actual in ("integer", "number", "boolean"):
        return f"must be text, but is read as {json.dumps(value)}: put it in quotes"
    return f"must be {wanted}, not {_NOUNS.get(actual or '', 'empty')}"


def _out_of_bounds(value: Any, schema: Json) -> Iterator[str]:
    if "enum" in schema and value not in schema["enum"]:
        yield f"must be one of {', '.join(schema['enum'])}"
    if "pattern" in schema and not re.search(schema["pattern"], value):
        yield f"must match {schema['pattern']}"
    if "minimum" in schema and not value >= schema["minimum"]:
        yield f"must be {schema['minimum']} or more"
    if "maximum" in schema and not value <= schema["maximum"]:
        yield f"must be {schema['maximum']} or less"
    for measure, unit in (("Length", "characters"), ("Items", "items")):
        if (least := schema.get(f"min{measure}")) and len(value) < least:
            yield "must not be empty" if least == 1 else f"must have {least} {unit} or more"
        if (most := schema.get(f"max{measure}")) and len(value) > most:
            yield f"must have at most {most} {unit}"


def _suggestion(name: str, known: Json) -> str:
    """The same name elsewhere is more likely wrong indentation than a typo here."""
    spec = crd.root_schema()["properties"]["spec"]
    here = {each.lower(): each for each in known}
    plain = re.sub(r"[-_ ]", "", name).lower()
    elsewhere = [path for path, _ in crd.fields(spec, "spec") if path.endswith(f".{name}")]
    close = [here[each] for each in get_close_matches(plain, here, 1, cutoff=0.7)]
    if guesses := close if plain in here else [*elsewhere[:2], *close]:
        return f": did you mean {' or '.join(guesses)}?"
    return f": the fields here are {', '.join(known)}"
