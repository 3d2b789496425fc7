"""Lets Hypothesis choose histories, and shrink one that fails."""

from collections import Counter

import hypothesis
from hypothesis import strategies

from tests.simulation.history import any_history
from tests.simulation.run import run


def search(count, seed):
    """Runs `count` different histories."""
    counts, seen = Counter(), set()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.randoms(use_true_random=False).map(any_history))
    def holds(history):
        hypothesis.assume(history not in seen)
        counts.update(run(history))
        seen.add(history)

    holds()
    return counts
