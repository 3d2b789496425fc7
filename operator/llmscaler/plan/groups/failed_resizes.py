"""Sizes that an engine cannot be resized to. Some models fail only then, and always do."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timedelta

from llmscaler.api.spec import Revision, Spec
from llmscaler.api.status import FailedResize
from llmscaler.plan.groups import sizing
from llmscaler.state.group import Group
from llmscaler.state.world import World, digest

MAX_ATTEMPTS = 2
# Long enough for two engines that load for hours. Two accidents must not bar a size for good.
REMEMBERED_FOR = timedelta(days=1)
REMEMBERED_AT_MOST = 32


def remembered(
    world: World, revision: Revision, replicas: int, engines: list[Group], now: datetime
) -> list[FailedResize]:
    """Those of one revision, oldest first. Reaching a size later clears its record."""
    if not revision.elastic:
        return []
    current = [engine for engine in engines if engine.revision == revision]
    known = {
        engine.name: FailedResize(
            pod=engine.name,
            revision=digest(revision),
            message=engine.resize.message,
            time=now,
            ranks=engine.resize.target,
            replicas=replicas,
        )
        for engine in current
        # A pod that is stopped under a resize says nothing about the size.
        if engine.resize
        and engine.resize_failed
        and not any(pod.terminating for pod in engine.pods)
    }
    at_rest = [engine for engine in current if engine.placement and not engine.resize]
    names = {engine.name for engine in engines}
    stored = world.deployment.status.failed_resizes if world.deployment else None
    earlier = [each for each in stored or [] if each.revision == digest(revision)]
    counts = Counter(each.ranks for each in earlier)
    for each in earlier:
        reached = (e.size for e in at_rest if e.pods[0].created >= each.time.replace(microsecond=0))
        was_an_accident = each.ranks in reached and counts[each.ranks] < MAX_ATTEMPTS
        if each.pod in names or (now - each.time < REMEMBERED_FOR and not was_an_accident):
            known[each.pod] = each
    return sorted(known.values(), key=lambda each: (each.time, each.pod))[-REMEMBERED_AT_MOST:]


def given_up(failures: Iterable[FailedResize], revision: Revision) -> dict[int, FailedResize]:
    """The sizes that are not tried again, each with its last failure."""
    failures = [each for each in failures if each.revision == digest(revision)]
    last = {each.ranks: each for each in failures}
    counts = Counter(each.ranks for each in failures)
    return {ranks: each for ranks, each in last.items() if counts[ranks] >= MAX_ATTEMPTS}


def to_keep(
    engines: list[Group], spec: Spec, unreachable: dict[int, FailedResize]
) -> dict[Group, int]:
    """The failed engines that stay, as a successor would fail the same, and the share of each."""
    by_name = {engine.name: engine for engine in engines if not engine.displaced}
    kept, left = {}, sizing.reachable(spec, spec.replicas)
    for ranks, last in unreachable.items():
        if last.pod in by_name and last.replicas == spec.replicas and ranks <= left:
            kept[by_name[last.pod]] = ranks
            left -= ranks
    return kept
