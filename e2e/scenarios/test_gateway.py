"""How clients get in: by the cluster's DNS, through a Gateway, or as an InferencePool picks."""

import asyncio
import os

import aiohttp
import yaml

from e2e.cluster.cache import PROJECT
from e2e.harness.gateway import gateway
from e2e.harness.load import complete_once, load
from e2e.harness.objects import simulating
from e2e.scenarios.steps import CHANGED, gone, is_ready, pod_url, serving
from llmscaler.common.prometheus_text import samples


def example(name, kind):
    bodies = yaml.safe_load_all((PROJECT / "examples/gateway" / name).read_text())
    return [each for each in bodies if each["kind"] == kind]


async def test_a_pod_reaches_the_model_by_its_name(space):
    await serving(space, name="qwen")
    script = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"
    whole = space.deployments["qwen"]["status"]["url"]
    for number, url in enumerate(("http://qwen:8000", whole)):
        pod = (f"client-{number}", f"--image={os.environ['SIM_IMAGE']}", "--restart=OnFailure")
        command = ("python3", "-c", script, f"{url}/v1/models")
        await space.kubectl("run", *pod, "--command", "--", *command)
        await space.kubectl("wait", "pod", pod[0], "--for=jsonpath={.status.phase}=Succeeded")
        assert '"id":"sim"' in await space.kubectl("logs", pod[0])


async def test_behind_traefik_a_scale_down_and_a_rollout_lose_nothing(space, figure):
    [route] = example("several-models.yaml", "HTTPRoute")
    [large, _] = example("several-models.yaml", "LLMDeployment")
    slow = simulating(load_seconds=8)
    await serving(space, 3, "large", drain=large["spec"]["drain"], engine=slow)
    async with gateway(space, route["spec"]["rules"][:1]) as host:
        url = f"{host}/large"
        async with asyncio.timeout(60):
            while (await complete_once(url, 1)).fault:
                await asyncio.sleep(0.5)
        async with load(url, tokens=(10, 60, 400)) as tally:
            await asyncio.sleep(2)
            await space.scale("large", 2)
            await space.settled("large", 2)
            old = set(space.pods("large"))
            await space.change("large", engine=CHANGED)
            await gone(space, *old)
            await space.settled("large", 2)
    figure("requests through Traefik, none lost", tally.sent)
    assert (tally.faults, len(space.departures.gone())) == ([], 3)


async def test_the_members_of_the_examples_pool_are_scraped_and_wake_the_model(space):
    """The test plays the endpoint picker: it takes the pods that are selected and ready."""
    [pool] = example("inference-pool.yaml", "InferencePool")
    selector = pool["spec"]["selector"]["matchLabels"].items()

    def members():
        pods = space.all_pods.items()
        return [n for n, p in pods if selector <= p["metadata"]["labels"].items() and is_ready(p)]

    async def scrape(pod):
        async with aiohttp.request("GET", f"{pod_url(space, pod)}/metrics") as reply:
            [waiting] = samples(await reply.text(), "vllm:num_requests_waiting")
        return waiting.value

    policy = {"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 5}
    engine = {"dataParallel": 2, **simulating(load_seconds=8)}
    await space.deploy("qwen", replicas=0, autoscaling=policy, engine=engine)
    await space.settled("qwen", 0)
    [activator] = await space.until(members)
    request = asyncio.create_task(complete_once(pod_url(space, activator), 5))
    await space.until(lambda: space.pods("qwen"))
    assert await scrape(activator) == 1
    assert (await request).fault is None
    [woken] = await space.until(lambda: set(members()) - {activator})
    assert space.all_pods[woken]["metadata"]["labels"]["llm-d.ai/engine-type"] == "vllm"
    async with asyncio.timeout(30):
        # Scrapes do not keep it awake.
        while woken in members():
            assert await scrape(woken) == 0
            await asyncio.sleep(0.05)
    await space.settled("qwen", 0)
