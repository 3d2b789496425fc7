"""A spec that cannot work costs no more than the rollout's allowance, and reverting recovers."""

import asyncio

from e2e.harness.load import load
from e2e.harness.namespace import identity
from e2e.harness.objects import simulating
from e2e.scenarios.steps import PodCounts, gone, identities, ready_pods, serving, stalled


def asking_for(memory):
    return {"resources": {"requests": {"memory": memory}}}


async def test_a_bad_revision_leaves_the_old_pods_serving_and_reverting_recovers(space):
    url = await serving(space)
    old = {name: identity(pod) for name, pod in space.pods("llm").items()}
    never_pull = {"spec": {"containers": [{"name": "engine", "imagePullPolicy": "Never"}]}}
    async with load(url) as tally:
        await space.change("llm", engine={"image": "localhost/missing:1"}, podTemplate=never_pull)
        assert "localhost/missing:1" in await stalled(space, "ImagePull")
        await space.change(
            "llm", engine={"image": None, **simulating(crash_on_start=1)}, podTemplate=None
        )
        assert "exited with status 1" in await stalled(space, "CrashLoop")
        await space.change("llm", engine={"env": None})
        await space.settled("llm", 1)
    assert tally.faults == []
    assert {name: identity(pod) for name, pod in space.pods("llm").items()} == old


async def test_memory_typos_cost_one_of_four_engines_however_long_they_stand(space, figure):
    url = await serving(space, 4, rollout={"schedulingTimeoutSeconds": 2})
    before, counts = identities(space), PodCounts(space)
    async with load(url) as tally:
        await space.change("llm", engine=asking_for("64Ti"))
        await space.until(lambda: set(before) - set(space.all_pods), "an old engine to make room")
        assert "Insufficient memory" in await stalled(space, "Unschedulable")
        # Many scheduling timeouts, and longer than a freed GPU is counted on.
        await asyncio.sleep(40)
        await space.change("llm", engine=asking_for("46Ti"))
        await asyncio.sleep(15)
        await space.change("llm", engine={"resources": None})
        await space.settled("llm", 4)
    figure("requests, none lost", tally.sent)
    assert (counts.fewest_ready, tally.faults) == (3, [])
    assert sum(before.get(name) == each for name, each in identities(space).items()) == 3


async def test_while_a_revision_crashes_repair_and_growth_use_the_last_that_served(space, figure):
    good = simulating(load_seconds=5)
    url = await serving(space, engine=good)
    [old] = space.pods("llm")
    async with load(url) as tally:
        await space.change("llm", engine=simulating(crash_on_start=1))
        await stalled(space, "CrashLoop")
        await space.kubectl("delete", "pod", old, "--wait=false")
        await space.until(lambda: ready_pods(space) - {old}, "a replacement to serve", 60)
        await gone(space, old)
        await space.scale("llm", 3)
        await space.until(lambda: len(ready_pods(space)) == 3, "three engines to serve", 60)
        await stalled(space, "CrashLoop")
        repaired = {name: identity(space.all_pods[name]) for name in ready_pods(space)}
        await space.change("llm", engine=good)
        await space.settled("llm", 3)
    figure("requests, none lost", tally.sent)
    assert (tally.faults, identities(space)) == ([], repaired)
