"""The field reference, as Markdown, from the same schema that the API server enforces."""

import json
from collections.abc import Iterator

from llmscaler.api import crd, names
from llmscaler.api.base import Json

HEADER = f"""\
<!-- Generated from operator/llmscaler/api by `make crds`. Do not edit. -->
# Field reference

`{names.KIND}`, `{names.API_VERSION}`, short name `llm`. `kubectl explain llm.spec` shows the same.
Under each table are the combinations that the API server refuses, in the words of its refusal.
"""


def reference() -> str:
    root = crd.root_schema()
    sections = [(path, _element(field), field) for path, field in crd.fields(root)]
    lines = [HEADER, *_refusals(root)]
    for path, element, field in sections:
        if "properties" in element:
            title = path if element is field else f"{path}[]"
            lines += [f"## `{title}`\n", f"{field['description']}\n", *_table(element)]
            lines += _refusals(element, *element["properties"].values())
    return "\n".join(lines)


def _table(section: Json) -> Iterator[str]:
    yield "| Field | Type | Default | Meaning |\n|---|---|---|---|"
    for name, field in section["properties"].items():
        default = "required" if name in section.get("required", ()) else _default(field)
        meaning = field.get("description", "").replace("|", "\\|")
        yield f"| `{name}` | {_type(field)} | {default} | {meaning} |"
    yield ""


def _refusals(section: Json, *fields: Json) -> list[str]:
    """A field that has a section of its own has its rules listed there."""
    schemas = [section, *(each for each in fields if "properties" not in each)]
    rules = [rule for each in schemas for rule in each.get("x-kubernetes-validations", [])]
    return [*dict.fromkeys(f"- {rule['message']}" for rule in rules), ""] if rules else []


def _type(field: Json) -> str:
    if "enum" in field:
        return ", ".join(f"`{each}`" for each in field["enum"])
    if "items" in field:
        return f"list of {_type(field['items'])}"
    low, high = field.get("minimum"), field.get("maximum")
    bounds = "" if low is None else f", {low} or more" if high is None else f", {low} to {high}"
    return f"{field['type']}{bounds}"


def _default(field: Json) -> str:
    has_one = "default" in field and "properties" not in field
    return f"`{json.dumps(field['default'])}`" if has_one else ""


def _element(field: Json) -> Json:
    element: Json = field.get("items", field)
    return element
