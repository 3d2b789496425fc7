"""What the operator costs at 50 and at 500 resources, beside a bare list and watch."""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from e2e.bench.operator.rounds import Results, one_round
from e2e.bench.operator.stage import staged

SIZES = (50, 500)


def measure() -> Results:
    """One repeat: the value of each measure for each contender. See `rounds` for the measures."""
    return measure_repeats(1)[0]


def measure_repeats(repeats: int, sizes: tuple[int, ...] = SIZES) -> list[Results]:
    """The repeats share their API server and its objects. Each starts its contenders afresh."""
    with TemporaryDirectory() as folder, staged(Path(folder), sizes) as stage:
        return [asyncio.run(one_round(stage)) for _ in range(repeats)]
