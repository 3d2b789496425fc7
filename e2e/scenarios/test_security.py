"""What other pods, and the users of a deployment, cannot do."""

import asyncio
import base64
import ipaddress
import json
import time

import aiohttp
import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from e2e.harness import operator
from e2e.harness.kubectl import kubectl
from e2e.harness.load import complete_once, load
from e2e.harness.objects import ELASTIC
from e2e.scenarios.steps import leader_of, serving, stalled

RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


async def status_of(method, url, **options):
    async with aiohttp.request(method, url, **options) as reply:
        return reply.status


async def test_no_one_else_can_start_a_drain_or_end_a_hold(space):
    await serving(space, 2)
    target, other = space.pods("llm").values()
    control = f"http://{target['status']['podIP']}:8100"
    query = ("get", "secret", "llmscaler-signing-key", r"--output=jsonpath={.data.private\.pem}")
    key = base64.b64decode(await kubectl(*operator.SCOPE, *query))

    def signed(by=key, pod=target, seconds=60, serial=1000):
        claims = {"aud": pod["metadata"]["uid"], "exp": time.time() + seconds}
        claims["intent"] = {"serial": serial, "draining": True, "hold": False}
        return {"Authorization": f"Bearer {jwt.encode(claims, by, algorithm='EdDSA')}"}

    forged = (signed(by=Ed25519PrivateKey.generate()), signed(pod=other), signed(seconds=-60), {})
    for headers in forged:
        assert await status_of("PUT", f"{control}/intent", headers=headers) == 403
        assert await status_of("GET", f"{control}/watch", headers=headers) == 403
    hook = other["spec"]["containers"][0]["lifecycle"]["preStop"]["httpGet"]["httpHeaders"][0]
    for headers in ({}, {hook["name"]: hook["value"]}):
        assert await status_of("GET", f"{control}/pre-stop", headers=headers) == 403
    # The signature is good here, which shows that the others failed for the reason meant.
    assert await status_of("PUT", f"{control}/intent", headers=signed(serial=-1)) == 409
    async with aiohttp.request("GET", f"{control}/state") as reply:
        state = await reply.json()
    assert (state["intent"]["draining"], state["intent"]["hold"]) == (False, True)


async def test_everything_that_we_add_passes_pod_security_restricted(space):
    await kubectl("label", "namespace", space.name, "pod-security.kubernetes.io/enforce=restricted")
    await space.deploy("unset")
    message = await stalled(space, "PodRejected", "unset")
    assert ('container "engine"' in message, "sidecar" in message) == (True, False)
    url = await serving(
        space,
        2,
        elastic=ELASTIC,
        autoscaling={"minReplicas": 0, "maxReplicas": 2},
        podTemplate={"spec": {"containers": [{"name": "engine", "securityContext": RESTRICTED}]}},
    )
    assert (await complete_once(url, 5)).fault is None
    assert any("activator" in name for name in space.all_pods)


async def test_keys_reach_no_log_event_or_status_and_no_shell_reads_the_users_text(space):
    key, token, name = "key-0b7c1d9e", "hf_AbCdEf123456", "a;`touch /tmp/run` $(id) 'b\""
    literals = (f"--from-literal=key={key}", f"--from-literal=token={token}")
    await space.kubectl("create", "secret", "generic", "keys", *literals)
    engine = {
        "apiKeySecretRef": {"name": "keys", "key": "key"},
        "hfTokenSecretRef": {"name": "keys", "key": "token"},
        "args": ["--served-model-name", name],
    }
    # The kubelet fills the key in, and the engine's last words quote the flag that it refuses.
    await space.deploy("crashing", engine={**engine, "args": ["--no-such-flag=$(VLLM_API_KEY)"]})
    await space.deploy("careless", engine={"args": [f"--no-such-flag={token}"]})
    url = await serving(space, 2, elastic=ELASTIC, engine=engine)
    assert await status_of("GET", f"{url}/v1/models", headers={"Authorization": "Bearer x"}) == 401
    bearer = {"Authorization": f"Bearer {key}"}
    async with aiohttp.request("GET", f"{url}/v1/models", headers=bearer) as reply:
        assert (await reply.json())["data"][0]["id"] == name
    assert "run" not in (await space.kubectl("exec", leader_of(space), "--", "ls", "/tmp")).split()
    await space.scale("llm", 3)
    await space.settled("llm", 3)
    assert "may hold a secret" in await stalled(space, "CrashLoop", "crashing")
    assert "--no-such-flag=[hidden]" in await stalled(space, "CrashLoop", "careless")

    secrets = json.loads(await space.kubectl("get", "secrets", "--output=json"))["items"]
    [ray] = (each["data"]["token"] for each in secrets if "-ray-" in each["metadata"]["name"])
    logs = ("logs", "--all-containers", "--tail=-1", "--selector")
    written = [
        await space.kubectl(*logs, "llmscaler.dev/deployment=llm"),
        await kubectl(*operator.SCOPE, *logs, "app.kubernetes.io/name=llmscaler"),
        json.dumps([space.all_events, space.statuses]),
    ]
    assert all(space.name in text or "resized" in text for text in written)
    for secret in (key, token, base64.b64decode(ray).decode()):
        assert not any(secret in text for text in written)


async def test_the_network_policy_allows_every_connection_that_an_engine_makes(space):
    """No plugin enforces policies in the test cluster, so this reads the connections instead."""
    url = await serving(space, 3, elastic=ELASTIC, networkPolicy={"enabled": True})
    policy = json.loads(await space.kubectl("get", "networkpolicy", "llm", "--output=json"))["spec"]
    labels = {pod["status"]["podIP"]: pod["metadata"]["labels"] for pod in space.all_pods.values()}

    def selects(selector, ip):
        return selector["matchLabels"].items() <= labels.get(ip, {}).items()

    def allows(source, port):
        return any(
            ("ports" not in rule or port in [each["port"] for each in rule["ports"]])
            and ("from" not in rule or any(selects(p["podSelector"], source) for p in rule["from"]))
            for rule in policy["ingress"]
        )

    async with load(url, clients=2):
        await asyncio.sleep(0.5)
        inbound = await inbound_connections(space, leader_of(space))
    assert {6379, 8000, 8100} <= {port for _, port in inbound}
    assert [each for each in inbound if not allows(*each)] == []
    assert all(selects(policy["podSelector"], ip) for ip in labels)
    assert [allows("10.0.0.1", port) for port in (6379, 8265, 8100)] == [False, False, True]


async def inbound_connections(space, pod):
    """As (source address, our port), from beyond loopback."""

    def endpoint(text):
        address, port = text.split(":")
        return str(ipaddress.ip_address(bytes.fromhex(address[-8:])[::-1])), int(port, 16)

    # The sidecar's sockets are dual-stack, and listed with the IPv4 address at the end.
    text = await space.kubectl("exec", pod, "--", "cat", "/proc/net/tcp", "/proc/net/tcp6")
    table = [line for line in text.splitlines() if "local_address" not in line]
    rows = [(endpoint(row[1]), endpoint(row[2]), row[3]) for row in map(str.split, table)]
    listening = {local[1] for local, _, state in rows if state == "0A"}
    return {
        (remote[0], local[1])
        for local, remote, state in rows
        if state == "01" and local[1] in listening and not remote[0].startswith("127.")
    }
