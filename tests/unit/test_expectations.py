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


async def test_an_expectation_stands_until_the_pods_are_listed():
    cache, kube = Cache("llmscaler"), Answers([KubeError("no answer"), [POD]])
    cache.expectations.add(KEY)
    assert await cache.satisfy_expectations(kube, ("ns", "other"))
    assert [await cache.satisfy_expectations(kube, KEY) for _ in range(3)] == [False, True, True]
    assert cache.pods.get(("ns", "a")) == POD
