"""Histories that differ only in the write at which the operator crashes."""

from dataclasses import replace

from tests.simulation.history import History
from tests.simulation.run import run

STORIES = {
    "rollout": History(((None, "set_image", "b"), (None, "delete")), routed=True),
    "resize": History(((None, "scale", 4), (None, "scale", 2)), shape=(2, 4, 1)),
    "vacancy": History(
        ((None, "scale", 3), (None, "scale", 4)), replicas=4, shape=(2, 4, 2), memory_lingers=40
    ),
    "leak": History(((None, "evict", 0),), replicas=1, memory_lingers=40, on_leak="Taint"),
    "sleep": History(((0, "autoscale", 0), (60, "load", 4, 5)), replicas=1, clients=0),
}


def crashing(story, mishap, spared, count=1, every=1):
    crash = (0, "spoil_writes", mishap, spared, count, every)
    return replace(story, events=(crash, *story.events))


def crashes_in(story):
    """One before and one after each write that the story makes."""
    for spared in range(run(story)["writes"]):
        yield crashing(story, "crash before", spared)
        yield crashing(story, "crash after", spared)
