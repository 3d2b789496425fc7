"""A write that may have landed is looked up before anything is planned."""

from llmscaler.controller.cluster.cache import Cache
from llmscaler.kube.client import KubeError

KEY = ("ns", "llm")
POD = {"metadata": {"namespace": "ns", "name": "a", "resourceVersion": "7"}, "spec": {}}


class Answers(list):
    async def list(self, kind, namespace, selector):
        assert (namespace, selector) == ("ns", "llmscaler.dev/deployment=llm")
        if isinstance(answer := self.pop(0), KubeError):
            raise answer
        return answer, 7


async def test_a_doubt_stands_until_the_pods_are_listed():
    cache, kube = Cache("llmscaler"), Answers([KubeError("no answer"), [POD]])
    cache.in_doubt.add(KEY)
    assert await cache.settle_doubt(kube, ("ns", "other"))
    assert [await cache.settle_doubt(kube, KEY) for _ in range(3)] == [False, True, True]
    assert cache.pods.get(("ns", "a")) == POD
