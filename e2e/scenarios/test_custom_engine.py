"""An engine that llmscaler knows nothing of, started with no launcher."""

import os

from e2e.harness.load import load
from e2e.scenarios.steps import faults, open_requests, serving

# The simulator's image has `vllm serve` as its entrypoint.
ARGS = ["$(LLMSCALER_MODEL)", "--host=$(LLMSCALER_HOST)", "--port=$(LLMSCALER_PORT)"]


async def test_a_custom_engine_leaves_without_losing_a_request(space):
    engine = {"type": "custom", "image": os.environ["SIM_IMAGE"], "args": ARGS}
    url = await serving(space, 2, engine=engine)
    pods = space.pods("llm")
    assert not any("command" in pod["spec"]["containers"][0] for pod in pods.values())
    async with load(url) as tally:
        requests = [each for pod in pods for each in await open_requests(space, pod, tokens=100)]
        await space.scale("llm", 1)
        await space.settled("llm", 1)
    assert (await faults(requests), tally.faults) == ([], [])
    assert len(space.departures.gone()) == 1
    assert space.departures.out_of_order() == {}
