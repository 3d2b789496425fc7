"""`llmscaler history` and `llmscaler undo`: the revisions that have served."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import typer
import yaml
from pydantic import ValidationError

from llmscaler.api import names
from llmscaler.api.base import Json
from llmscaler.api.spec import Revision, Spec
from llmscaler.cli import lookup, output
from llmscaler.cli.options import Format
from llmscaler.cli.runner import CommandError
from llmscaler.kube.client import Kube
from llmscaler.kube.kinds import REVISIONS
from llmscaler.state.parse import owned_by, revision_of


@dataclass(frozen=True)
class Entry:
    number: int
    served_at: datetime
    revision: Revision


@dataclass(frozen=True)
class History:
    deployment: Json
    # Oldest first.
    entries: list[Entry]

    @classmethod
    async def fetch(cls, kube: Kube, name: str) -> "History":
        body = await lookup.deployment(kube, name)
        selector = f"{names.DEPLOYMENT_LABEL}={body['metadata']['name']}"
        stored, _ = await kube.list(REVISIONS, kube.namespace, selector)
        entries = (
            Entry(
                each["revision"],
                datetime.fromisoformat(each["metadata"]["creationTimestamp"]),
                revision_of(each),
            )
            for each in stored
            if owned_by(each, body["metadata"]["uid"]) and revision_of(each).model
        )
        return cls(body, sorted(entries, key=lambda each: each.number))

    @cached_property
    def current(self) -> Entry | None:
        """None if the spec has not served."""
        try:
            wanted = Spec.model_validate(self.deployment["spec"]).revision
        except ValidationError:
            return None
        return next((each for each in reversed(self.entries) if each.revision == wanted), None)

    def numbered(self, number: int) -> Entry:
        if found := next((each for each in self.entries if each.number == number), None):
            return found
        kept = ", ".join(str(each.number) for each in self.entries) or "none"
        raise CommandError(f"there is no revision {number}; those that are kept: {kept}")

    def previous(self) -> Entry:
        """The last that has served, other than the spec's own."""
        if others := [each for each in self.entries if each != self.current]:
            return others[-1]
        raise CommandError("no other revision has served, so there is none to go back to")

    def spec_at(self, entry: Entry) -> Json:
        """The size, the adapters and all else that makes no pod stay as they are."""
        now, then = self.deployment["spec"], entry.revision.to_dict()
        of_pods = {field.alias for field in Revision.model_fields.values()}
        then["gpu"]["release"]["onLeak"] = now["gpu"]["release"]["onLeak"]
        if "lora" in then:
            then["lora"] = now.get("lora", {})
        return {name: value for name, value in now.items() if name not in of_pods} | then


async def history(kube: Kube, name: str, number: int | None, output_format: Format) -> None:
    found = await History.fetch(kube, name)
    entries = found.entries if number is None else [found.numbered(number)]
    if output_format is Format.JSON:
        output.show_json({"items": [_as_json(each, found) for each in entries]})
    elif number is not None:
        typer.echo(yaml.safe_dump(entries[0].revision.to_dict(), sort_keys=False), nl=False)
    else:
        _show(found)


def _as_json(entry: Entry, found: History) -> Json:
    return {
        "revision": entry.number,
        "servedAt": entry.served_at.isoformat(),
        "current": entry == found.current,
        "spec": entry.revision.to_dict(),
    }


def _show(found: History) -> None:
    table = output.table(header=True)
    for header in ("REVISION", "AGE", "MODEL", "CHANGED"):
        table.add_column(header)
    for before, entry in zip([None, *found.entries], found.entries, strict=False):
        changed = _changes(before.revision.to_dict(), entry.revision.to_dict()) if before else ()
        number = f"{entry.number} (current)" if entry == found.current else str(entry.number)
        model, age = entry.revision.model, output.ago(entry.served_at)
        table.add_row(number, age, model, ", ".join(changed) or "-")
    output.show(table)
    if found.current is None:
        typer.echo("The present spec has not served yet.")


def _changes(old: Json, new: Json) -> Iterator[str]:
    """The names of the fields, but not their values, which may be secrets."""
    for name in dict.fromkeys([*new, *old]):
        before, after = old.get(name), new.get(name)
        if name != "podTemplate" and isinstance(before, dict) and isinstance(after, dict):
            yield from (f"{name}.{below}" for below in _changes(before, after))
        elif before != after:
            yield name
