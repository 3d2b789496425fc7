"""Writing the gate beside a kubelet that writes its own conditions."""

from types import SimpleNamespace

from llmscaler.controller.apply import Applier
from llmscaler.controller.cluster.cache import Cache
from llmscaler.kube.client import STRATEGIC, Kube
from llmscaler.kube.kinds import PODS
from llmscaler.plan.actions import Plan, SetGate
from tests.builders import NOW, pod, world


async def test_only_our_condition_is_written_and_none_is_lost(api, kubeconfig, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    api.run("run", "a", "--image=none")
    async with Kube.connect() as kube:
        deps = SimpleNamespace(kube=kube, cache=Cache("llmscaler"))

        async def set_gate(body, is_open):
            seen = SimpleNamespace(world=world(None), pods={"a": body})
            plan = Plan((SetGate(pod("a"), is_open, "Why"),), waiting=False)
            return await Applier(deps, seen, NOW).run(plan)

        for turn in range(50):
            before = await kube.get(PODS, api.namespace, "a")
            ready = {"type": "Ready", "status": "False", "reason": f"R{turn}"}
            after = await kube.patch(
                PODS, before, {"status": {"conditions": [ready]}}, "status", STRATEGIC
            )
            assert not await set_gate(before, turn % 2 == 0)
            # Without its status, so that theirs survives only if we leave it alone.
            assert await set_gate({"metadata": after["metadata"]}, turn % 2 == 0)
            conditions = (await kube.get(PODS, api.namespace, "a"))["status"]["conditions"]
            assert {each["type"]: (each["status"], each["reason"]) for each in conditions} == {
                "Ready": ("False", f"R{turn}"),
                "llmscaler.dev/serving": (str(turn % 2 == 0), "Why"),
            }
