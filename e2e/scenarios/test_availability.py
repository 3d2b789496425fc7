import asyncio
import json
import time

import aiohttp
import pytest

from e2e.harness import operator
from e2e.harness.kubectl import KubectlError, kubectl
from e2e.harness.load import load
from e2e.scenarios.steps import identities, serving

KEY = "secret/llmscaler-signing-key"
METRICS = "/apis/custom.metrics.k8s.io/v1beta2/namespaces"


async def stored_key():
    found = await kubectl(*operator.SCOPE, "get", KEY, "--ignore-not-found", "--output=json")
    return json.loads(found)["data"]["public.pem"] if found else None


async def metrics_api_answers(space):
    subject = "llmdeployments.llmscaler.dev/llm/llmscaler_requests_in_flight"
    try:
        return await kubectl("get", "--raw", f"{METRICS}/{space.name}/{subject}")
    except KubectlError:
        return None


async def eventually(ask):
    async with asyncio.timeout(120):
        while not (answer := await ask()):
            await asyncio.sleep(0.5)
    return answer


@pytest.mark.alone
async def test_losing_the_signing_key_costs_no_request_no_restart_and_no_verdict(space, figure):
    url = await serving(space, 2)
    before, first = identities(space), await stored_key()
    async with load(url) as tally:
        await kubectl(*operator.SCOPE, "delete", KEY)
        assert await eventually(stored_key) == first

        async with operator.down():
            await kubectl(*operator.SCOPE, "delete", KEY)
        restarted = time.monotonic()
        assert await eventually(stored_key) != first
        await space.scale("llm", 1)
        await space.settled("llm", 1)
        figure("s from the restart until a pod has left", time.monotonic() - restarted)
        await eventually(lambda: metrics_api_answers(space))
    assert tally.faults == []
    assert identities(space).items() < before.items()
    assert (len(space.events("GPUReleased")), space.departures.out_of_order()) == (1, {})


async def test_a_node_agent_refuses_an_unsigned_request_and_takes_no_write():
    agents = await operator.pods(operator.NODE_AGENT)
    url = f"http://{agents[0]['status']['podIP']}:8300/gpus"
    for method, status in {"GET": 403, "POST": 405, "PUT": 405, "DELETE": 405}.items():
        async with aiohttp.request(method, url) as reply:
            assert reply.status == status
