"""Load balancers that send to pods directly, and learn late that one is leaving."""

import asyncio

import aiohttp
import yaml

from e2e.harness import operator
from e2e.harness.endpoints import Endpoints
from e2e.harness.kubectl import tool
from e2e.harness.load import complete_once, load
from e2e.harness.load_balancer import LoadBalancer
from e2e.scenarios.steps import (
    CHANGED,
    address_of,
    faults,
    gone,
    identities,
    open_requests,
    serving,
)

LAG_SECONDS = 10


async def test_behind_haproxy_with_a_lagging_member_list_nothing_is_lost(space, figure):
    await serving(space, 3, drain={"deregistrationSeconds": LAG_SECONDS + 3})

    async def settled():
        await space.settled("llm", 2)
        addresses = {address_of(space, pod) for pod in space.pods("llm")}
        await space.until(lambda: balancer.members == addresses, "HAProxy to catch up")

    async with (
        LoadBalancer.start(space, "llm", LAG_SECONDS) as balancer,
        # So sparse that each pod falls quiet between two requests. Steady load would by itself
        # keep a draining pod until the load balancer had dropped it.
        load(balancer.url, clients=1, tokens=[2], think_seconds=1.5) as tally,
    ):
        await space.scale("llm", 2)
        await settled()
        await space.kubectl("delete", "pod", min(space.pods("llm")))
        await settled()
        old = set(space.pods("llm"))
        # Open past the deregistration of the first pod to go.
        long = [asyncio.create_task(complete_once(balancer.url, 20 * 30)) for _ in old]
        await space.change("llm", engine=CHANGED)
        await gone(space, *old)
        await settled()
    figure("requests, none lost", tally.sent)
    assert (tally.faults, await faults(long), len(space.departures.gone())) == ([], [], 4)


async def scraped_pods(space):
    """Those that the chart's PodMonitor selects."""
    options = ("--set=podMonitor.enabled=true", "--show-only=templates/pod-monitor.yaml")
    monitors = yaml.safe_load_all(await tool("helm", "template", "x", operator.CHART, *options))
    [monitor] = (each for each in monitors if each["metadata"]["name"] == "x-sidecars")
    selector = monitor["spec"]["selector"]
    forms = {"Exists": "{}", "DoesNotExist": "!{}", "In": "{} in ({})", "NotIn": "{} notin ({})"}
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()] + [
        forms[each["operator"]].format(each["key"], ",".join(each.get("values", [])))
        for each in selector.get("matchExpressions", [])
    ]
    names = "--output=jsonpath={.items[*].metadata.name}"
    return (await space.kubectl("get", "pods", "--selector", ",".join(terms), names)).split()


async def test_a_draining_pod_leaves_the_endpoint_slice_is_still_scraped_and_can_return(space):
    url = await serving(space)
    [pod], before = space.pods("llm"), identities(space)
    address = address_of(space, pod)
    async with Endpoints.follow(space, "llm") as endpoints:
        requests = await open_requests(space, pod, tokens=20 * 20)
        await space.scale("llm", 0)
        await space.until(lambda: address not in endpoints.listed, "it to leave the slice", 10)
        assert await scraped_pods(space) == [pod]
        async with aiohttp.request("GET", f"http://{address}:8100/metrics") as reply:
            assert "llmscaler_requests_in_flight" in await reply.text()
        await space.scale("llm", 1)
        await space.until(lambda: endpoints.is_ready(address), "it to return to the slice", 10)
    assert await faults(requests) == []
    await space.settled("llm", 1)
    assert ((await complete_once(url, tokens=2)).fault, identities(space)) == (None, before)
    # The path that clouds' health checks ask for unless told otherwise.
    async with aiohttp.request("GET", f"{url}/") as reply:
        assert reply.status == 200
