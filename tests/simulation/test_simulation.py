"""The operator against a modelled cluster: a short, seeded run. `make soak` has the long one."""

from collections import Counter
from random import Random

import pytest

from tests.simulation.checks import Violation
from tests.simulation.history import any_history
from tests.simulation.mutants import MUTANTS
from tests.simulation.regressions import REGRESSIONS
from tests.simulation.run import run
from tests.simulation.sweep import STORIES, crashing


def test_seeded_histories():
    # Not by Hypothesis, whose choices change with the constants that it finds in the source.
    counts = sum((run(any_history(Random(seed))) for seed in range(20)), Counter())
    for reached in (
        "writes: crash after",
        "writes: unanswered",
        "watch events: dropped",
        "resizes: Verifying",
        "verdicts: Released",
        "verdicts: Leaked",
        "router: removals",
        "pods: unschedulable",
    ):
        assert counts[reached], reached


@pytest.mark.parametrize("story", STORIES)
def test_a_crash_after_every_write(story):
    counts = run(crashing(STORIES[story], "crash after", spared=0, count=1000))
    assert counts["writes: crash after"] > 20


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_history_that_once_did_harm(name):
    run(REGRESSIONS[name])


def test_a_history_runs_the_same_way_twice():
    history = any_history(Random(1))
    assert run(history) == run(history)


@pytest.mark.parametrize("bug", MUTANTS)
def test_a_bug_is_caught(bug):
    mutant = MUTANTS[bug]
    run(mutant.history)
    with mutant.applied(), pytest.raises(Violation) as caught:
        run(mutant.history)
    assert caught.value.invariant == mutant.caught_by
