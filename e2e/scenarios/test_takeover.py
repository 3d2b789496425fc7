"""Two operator processes, each behind a relay, and an API server whose audit log says who wrote.

They need no cluster, and are here because they take real time.
"""

import asyncio
import itertools
import json
import os
import signal
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from datetime import datetime

import httpx
import jwt
import pytest
import yaml

from e2e.cluster.api_server import LOOPBACK, start_api_server
from e2e.cluster.processes import Daemons
from e2e.harness.relay import Relay
from llmscaler.kube.client import Kube, KubeError
from llmscaler.kube.kinds import LLM_DEPLOYMENTS
from llmscaler.kube.kubeconfig import Access
from tests.api_server.rig import CHART, Api, Operator, helm
from tests.api_server.webhook import slow_webhook
from tests.prometheus import free_address

pytestmark = pytest.mark.alone

WRITES = ["create", "update", "patch", "delete"]
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "verbs": WRITES, "userGroups": ["system:serviceaccounts"]}],
}


class ApiServer(Daemons):
    def __init__(self, folder):
        super().__init__(folder / "logs")
        self.audit, self.started = folder / "audit.log", {}
        (folder / "policy.json").write_text(json.dumps(AUDIT_POLICY))
        self.options = {
            "endpoint-reconciler-type": "none",
            "disable-admission-plugins": "ServiceAccount",
            "audit-policy-file": folder / "policy.json",
            "audit-log-path": self.audit,
        }

    def start(self, name, command, cwd=None):
        self.started[name] = command, super().start(name, command, cwd)

    async def be_down(self, seconds):
        command, pid = self.started["kube-apiserver"]
        os.kill(pid, signal.SIGKILL)
        await asyncio.sleep(seconds)
        self.start("kube-apiserver", command)


@dataclass(frozen=True)
class Write:
    at: float
    verb: str
    resource: str
    done: bool


@dataclass
class Replica:
    operator: Operator
    relay: Relay
    server: ApiServer

    def writes(self, since=0):
        """All that reached the API server, but for those to the Lease and the key."""
        token = jwt.decode(self.operator.token, options={"verify_signature": False})["jti"]
        lines = self.server.audit.read_text().split("\n")[:-1]
        writes = [
            Write(
                datetime.fromisoformat(each["requestReceivedTimestamp"]).timestamp(),
                each["verb"],
                each["objectRef"]["resource"],
                each["responseStatus"]["code"] < 300,
            )
            for each in (json.loads(line) for line in lines if token in line)
            if each["objectRef"].get("namespace") != "llmscaler"
        ]
        return [each for each in writes if each.at > since]

    async def first_write(self, since):
        return (await until(lambda: [each for each in self.writes(since) if each.done]))[0].at


async def until(check, seconds=90):
    while not (result := await asyncio.to_thread(check)):
        assert (seconds := seconds - 0.25) > 0, "it never came true"
        await asyncio.sleep(0.25)
    return result


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api-server")
    server = ApiServer(folder)
    try:
        server.kubeconfig = start_api_server(folder, server, LOOPBACK, server.options)
        scope = ("--namespace=llmscaler", f"--kubeconfig={server.kubeconfig}")
        helm("install", "llmscaler", CHART, "--create-namespace", *scope)
        Api(server.kubeconfig, "default").run("wait", "crd", "--all", "--for=condition=Established")
        yield server
    finally:
        server.kill()


@pytest.fixture
async def kube(server):
    async with Kube.connect(Access(str(server.kubeconfig))) as client:
        yield client


@pytest.fixture
def api(server):
    api = Api(server.kubeconfig, f"test-{time.time_ns()}")
    api.run("create", "namespace", api.namespace)
    Api(server.kubeconfig, "llmscaler").run("delete", "leases", "--all")
    return api


@pytest.fixture
async def replicas(server, api, kube, tmp_path):
    """The leader and the standby, with a spec that changes so that a write is always due."""

    async def keep_changing(body):
        for surge in itertools.count(2):
            with suppress(KubeError):
                await kube.patch(
                    LLM_DEPLOYMENTS,
                    body,
                    {"spec": {"rollout": {"maxSurge": surge % 9 + 1}}},
                    lock=False,
                )
            await asyncio.sleep(0.25)

    async def start(name):
        relay = await stack.enter_async_context(Relay.to(int(url.rpartition(":")[2])))
        (folder := tmp_path / name).mkdir()
        operator = Operator(server.kubeconfig, folder, server=f"https://{LOOPBACK}:{relay.port}")
        operator.start(port=(port := int(free_address().split(":")[1])))
        stack.callback(operator.process.wait)
        stack.callback(operator.process.kill)
        await until(lambda: has_seen(port, api))
        return Replica(operator, relay, server)

    url = yaml.safe_load(server.kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
    changing = asyncio.create_task(keep_changing(api.deploy("changing")))
    async with AsyncExitStack() as stack:
        stack.callback(changing.cancel)
        leader = await start("leader")
        await leader.first_write(0)
        yield leader, await start("standby")


def has_seen(port, api):
    with suppress(httpx.HTTPError):
        return api.namespace in httpx.get(f"http://{LOOPBACK}:{port}/metrics", trust_env=False).text


@pytest.mark.parametrize(("how", "limit"), [(signal.SIGTERM, 2), (signal.SIGKILL, 20)])
async def test_the_standby_takes_over_in_time(replicas, figure, how, limit):
    leader, standby = replicas
    stopped = time.time()
    leader.operator.process.send_signal(how)
    began = await standby.first_write(0)
    figure(f"s from {how.name} to the standby's first write", began - stopped)
    assert stopped < began < stopped + limit
    assert leader.writes(began) == []


async def test_a_leader_whose_requests_hang_stops_first_and_what_it_sent_does_no_harm(
    replicas, api, figure
):
    leader, standby = replicas
    leader.relay.hold()
    held = time.time()
    for name in ("llm", "other"):
        await asyncio.to_thread(api.deploy, name)
    began = await standby.first_write(0)
    figure("s from a hang to the standby's first write", began - held)
    assert began < held + 20
    await until(lambda: len(api.pods()) == 3)
    serving = set(api.pods())

    leader.relay.deliver()
    await until(lambda: leader.writes(began))
    # Long enough for it to write again, if it were going to.
    await until(lambda: len(standby.writes(leader.writes()[-1].at)) > 20)
    late = leader.writes(began)
    figure("writes that arrived late", len(late))
    figure("of them, creations that were carried out", sum(each.done for each in late))
    # Nothing can make a creation conditional. A pod too many leaves like any other.
    assert {each.verb for each in late if each.done} <= {"create"}
    await until(lambda: set(api.pods()) == serving)


async def test_a_leader_that_was_frozen_stands_by_and_can_lead_again(replicas, figure):
    leader, standby = replicas
    leader.operator.process.send_signal(signal.SIGSTOP)
    frozen = time.time()
    began = await standby.first_write(0)
    figure("s from a freeze to the standby's first write", began - frozen)
    leader.operator.process.send_signal(signal.SIGCONT)
    thawed = time.time()
    await until(lambda: len(standby.writes(thawed)) > 20)
    assert [each for each in leader.writes(began) if each.done] == []
    standby.operator.process.terminate()
    assert await leader.first_write(began) > standby.writes()[-1].at


async def test_cut_watches_resume_and_resources_that_hang_stall_no_other(
    replicas, server, api, kube, figure
):
    leader, standby = replicas
    sound = Api(server.kubeconfig, f"{api.namespace}-sound")
    await asyncio.to_thread(sound.run, "create", "namespace", sound.namespace)

    async def deploy(namespace, name):
        head = {"apiVersion": "llmscaler.dev/v1alpha1", "kind": "LLMDeployment"}
        metadata = {"namespace": namespace, "name": name}
        await kube.create(LLM_DEPLOYMENTS, {**head, "metadata": metadata, "spec": {"model": "m"}})

    leader.relay.cut()
    async with slow_webhook(kube, api) as webhook:
        for number in range(40):
            await deploy(api.namespace, f"hangs-{number}")
        await until(lambda: webhook.waiting >= 32, seconds=20)
        began = time.monotonic()
        await deploy(sound.namespace, "llm")
        await until(sound.pods)
        figure(
            "s to a pod, beside 40 resources whose writes hang", took := time.monotonic() - began
        )
    assert (took < 5, standby.writes()) == (True, [])


async def test_both_outlive_an_api_server_that_is_down_for_longer_than_kopf_would_retry(
    replicas, server, api, figure
):
    await server.be_down(65)
    restarted = time.time()

    def writers():
        updates = [[w for w in each.writes(restarted) if w.verb == "update"] for each in replicas]
        return [each for each, made in zip(replicas, updates, strict=True) if len(made) > 100]

    # Lists alone, at one every 30 s, could not call for that many writes.
    [leader] = await until(writers)
    figure("s from its restart to the first write", await leader.first_write(restarted) - restarted)
    assert [each.operator.process.poll() for each in replicas] == [None, None]
    assert [each for each in replicas if each.writes(restarted)] == [leader]
