"""Changes of the spec that need no new pod."""

import os
import time

from e2e.harness.objects import simulating
from e2e.scenarios.steps import faults, identities, open_requests, serving, stalled


async def test_a_longer_drain_timeout_reaches_a_running_pod_and_its_open_replies(space):
    await serving(space, drain={"timeoutSeconds": 4})
    [pod], before = space.pods("llm"), identities(space)
    requests = await open_requests(space, pod, tokens=20 * 20)
    await space.change("llm", drain={"timeoutSeconds": 60})
    await space.settled("llm", 1)
    assert identities(space) == before
    await space.scale("llm", 0)
    began = time.monotonic()
    assert await faults(requests) == []
    assert time.monotonic() - began > 8, "the replies did not outlast the old timeout"
    await space.settled("llm", 0)
    assert (space.pods_seen, space.events("RequestsCut")) == ({pod}, [])


async def test_another_probe_reaches_a_running_pod(space):
    engine = simulating(fail_completions=1)
    await space.deploy("llm", engine=engine, health={"startupTimeoutSeconds": 5})
    await stalled(space, "StartupTimeout")
    await space.until(lambda: "answered 500" in space.condition("llm", "Stalled")["message"])
    before = identities(space)
    await space.change("llm", health={"probe": "http"})
    await space.settled("llm", 1, seconds=40)
    assert (identities(space), space.pods_seen) == (before, set(before))


async def test_writing_out_a_default_or_changing_a_time_restarts_nothing(space):
    await serving(space)
    before = identities(space)
    for change in (
        {"engine": {"args": [], "env": []}},
        {"podTemplate": {}},
        {"gpu": {"perRank": 1}},
        {"engine": {"image": os.environ["SIM_IMAGE"]}},
        {"engine": {"command": ["vllm", "serve"]}},
        {"drain": {"stopSeconds": 20, "minSeconds": 1}},
        {"gpu": {"release": {"timeoutSeconds": 30}}},
        {"health": {"unresponsiveSeconds": 200}},
    ):
        await space.change("llm", **change)
        await space.settled("llm", 1)
        assert (identities(space), space.pods_seen) == (before, set(before)), change
