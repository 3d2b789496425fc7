"""What a test needs built. It is marked `needs.with_args(builder)`, and asks `built(builder)`."""

import io
import os
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout

import pytest

Builder = Callable[[], str]


class _Collector:
    def __init__(self) -> None:
        self.builders: dict[str, Builder] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            for mark in item.iter_markers("needs"):
                self.builders |= {_variable(builder): builder for builder in mark.args}


def build_for(pytest_arguments: Sequence[str]) -> None:
    """Build what the selected tests need, and leave word of it in the environment."""
    collector = _Collector()
    # Whatever is wrong with the selection, the run that follows will say.
    with redirect_stdout(io.StringIO()):
        pytest.main(["--collect-only", *pytest_arguments], plugins=[collector])
    for variable, builder in collector.builders.items():
        os.environ[variable] = builder()


def built(builder: Builder) -> str:
    return os.environ.get(_variable(builder)) or pytest.skip("run these with `make e2e-real`")


def _variable(builder: Builder) -> str:
    return f"REAL_{builder.__name__.upper()}"
