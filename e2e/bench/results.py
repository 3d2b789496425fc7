"""The figures of every row, in one JSON file that is rewritten after each repeat."""

import os
from datetime import UTC, datetime
from statistics import median

from pydantic import BaseModel, TypeAdapter

from e2e.cluster.cache import PROJECT

FOLDER = PROJECT / "build/bench"

# One repeat of a row: by contender, then by measure.
Figures = dict[str, dict[str, float]]


class Row(BaseModel):
    measured: datetime
    cores: int
    repeats: list[Figures]

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for figures in self.repeats for name in figures))

    @property
    def measures(self) -> list[str]:
        return list(dict.fromkeys(m for f in self.repeats for each in f.values() for m in each))

    def values(self, contender: str, measure: str) -> list[float]:
        found = (figures.get(contender, {}).get(measure) for figures in self.repeats)
        return [value for value in found if value is not None]

    def median(self, contender: str, measure: str) -> float:
        return median(self.values(contender, measure))

    def worst(self, contender: str, measure: str) -> float:
        return max(self.values(contender, measure))


_ROWS = TypeAdapter(dict[str, Row])


def load() -> dict[str, Row]:
    path = FOLDER / "results.json"
    return _ROWS.validate_json(path.read_text()) if path.exists() else {}


def save(name: str, repeats: list[Figures]) -> None:
    """Replaces this row's figures, and keeps those of the others."""
    row = Row(measured=datetime.now(UTC), cores=len(os.sched_getaffinity(0)), repeats=repeats)
    FOLDER.mkdir(parents=True, exist_ok=True)
    draft = FOLDER / "results.draft"
    draft.write_bytes(_ROWS.dump_json(load() | {name: row}, indent=1) + b"\n")
    draft.replace(FOLDER / "results.json")


def number(value: float) -> str:
    """Three digits are more than any of these figures can vouch for."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 3):.3g}"
