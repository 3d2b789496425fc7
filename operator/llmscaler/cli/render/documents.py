"""Reads manifests as people save them, and remembers the line of each field."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from llmscaler.cli.runner import CommandError

Location = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Tells text from numbers and booleans as kubectl does, where PyYAML differs."""

    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", value):
            return f"{_TAG}float"
        if value in ("y", "Y", "n", "N"):
            return f"{_TAG}bool"
        return f"{_TAG}str" if ":" in value or tag in _KEPT_AS_TEXT else tag


_KEPT_AS_TEXT = (f"{_TAG}timestamp", f"{_TAG}value")
_Loader.bool_values = {**_Loader.bool_values, "y": True, "n": False}


@dataclass(frozen=True)
class Document:
    file: str
    body: Any
    node: yaml.Node

    def where(self, location: Location = ()) -> str:
        """The file and line of a field, or of the nearest parent that is written there."""
        node, line = self.node, self.node.start_mark.line
        for step in location:
            if not (found := _child(node, step)):
                break
            line, node = found[0].start_mark.line, found[1]
        return f"{self.file}:{line + 1}"


def read(file: str, content: bytes) -> Iterator[Document]:
    whole = decode(file, content)
    try:
        for text in _streams(file, whole):
            loader = _Loader(text)
            while loader.check_node():
                if node := loader.get_node():
                    _refuse_repeats(file, node, set())
                    yield from _unpack(Document(file, loader.construct_document(node), node))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = ": indent with spaces" if "'\\t'" in str(error.problem) else ""
        if "\N{NO-BREAK SPACE}" in whole:
            hint = ": the file has no-break spaces, as if pasted from a page; make them plain"
        raise CommandError(f"{file}:{line}: not valid YAML: {error.problem}{hint}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise CommandError(f"{file}: not valid YAML: {' '.join(str(error).split())}") from error


def decode(file: str, content: bytes) -> str:
    # Windows PowerShell writes UTF-16.
    encoding = json.detect_encoding(content)
    try:
        return re.sub(r"\r\n?", "\n", content.decode(encoding)).replace("\ufeff", "")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise CommandError(f"{file}:{line}: this is not {encoding}: save it as UTF-8") from error


def _streams(file: str, text: str) -> list[str]:
    """JSON is YAML, but for its tabs and for one value simply following another."""
    if not re.match(r'\s*\{\s*"', text) or re.search(r"^---", text, re.MULTILINE):
        return [text]
    values, end = [], 0
    while found := re.compile(r"\S").search(text, end):
        start = found.start()
        try:
            _, end = json.JSONDecoder().raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise CommandError(f"{file}:{error.lineno}: not valid JSON: {error.msg}") from error
        values.append("\n" * text.count("\n", 0, start) + text[start:end].replace("\t", " "))
    return values


def _refuse_repeats(file: str, node: yaml.Node, parents: set[int]) -> None:
    """YAML readers keep the last of two equal keys without a word."""
    if id(node) in parents:
        raise CommandError(f"{file}:{node.start_mark.line + 1}: this anchor contains itself")
    children = node.value if isinstance(node, yaml.SequenceNode) else []
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if (name := str(key.value)) in seen:
                raise CommandError(f"{file}:{key.start_mark.line + 1}: {name} is given twice")
            seen.add(name)
            children.append(value)
    for child in children:
        _refuse_repeats(file, child, parents | {id(node)})


def _unpack(document: Document) -> Iterator[Document]:
    """`kubectl get` wraps several objects in a List."""
    body = document.body
    listed = isinstance(body, dict) and str(body.get("kind")).endswith("List")
    if listed and isinstance(body.get("items"), list) and (found := _child(document.node, "items")):
        for item, node in zip(body["items"], found[1].value, strict=True):
            yield Document(document.file, item, node)
    elif body is not None:
        yield document


def _child(node: yaml.Node, step: str | int) -> tuple[yaml.Node, yaml.Node] | None:
    """Where it begins, and its value."""
    if isinstance(node, yaml.MappingNode):
        return next((pair for pair in reversed(node.value) if pair[0].value == step), None)
    if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
        return node.value[step], node.value[step]
    return None
