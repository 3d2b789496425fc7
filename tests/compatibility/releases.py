"""The documents of every release, and what it means to keep one whole."""

import json
from pathlib import Path

import pytest


def documents(name):
    return {
        f"{path.parent.name}:{number}": json.loads(line)
        for path in sorted(Path(__file__).parent.glob(f"*/{name}.jsonl"))
        for number, line in enumerate(path.read_text().splitlines(), 1)
    }


def for_each(name):
    found = documents(name)
    assert found, f"no release has {name}"
    return pytest.mark.parametrize("stored", found.values(), ids=found)


def losses(old, new, path=""):
    """What `new` lacks or has changed. It may have more fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [each for key in old for each in losses(old[key], new.get(key), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [each for pair in zip(old, new, strict=True) for each in losses(*pair, f"{path}[]")]
    return [] if old == new else [f"{path}: {old!r} became {new!r}"]
