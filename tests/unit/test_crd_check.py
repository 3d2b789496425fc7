"""When a spec may be acted on."""

import pytest

from llmscaler.controller.cluster.crd_check import OURS, CrdCheck
from llmscaler.kube.client import KubeError

KEY = ("ns", "llm")


class ApiServer:
    def __init__(self, error=None):
        self.error, self.reads = error, 0

    async def get(self, *_):
        self.reads += 1
        if self.error:
            raise self.error
        return OURS


async def test_the_crd_is_read_once_for_a_change_of_spec_and_never_for_one_of_size():
    check, reads = CrdCheck(server := ApiServer(), lambda: None), []
    for model, replicas in (("a", 1), ("a", 2), ("b", 2), ("b", 2)):
        assert not await check.problem_with(KEY, {"spec": {"model": model, "replicas": replicas}})
        reads.append(server.reads)
    assert reads == [0, 0, 1, 1]


@pytest.mark.parametrize(("status", "goes_ahead"), [(None, False), (500, False), (403, True)])
async def test_a_change_waits_for_the_crd_unless_reading_it_is_forbidden(status, goes_ahead):
    check = CrdCheck(server := ApiServer(KubeError("no", status)), lambda: None)
    await check.problem_with(KEY, {"spec": {"model": "a"}})
    problem = await check.problem_with(KEY, {"spec": {"model": "b"}})
    assert (problem and problem.reason) == (None if goes_ahead else "CRDUnreadable")
    server.error = None
    assert not await check.problem_with(KEY, {"spec": {"model": "b"}})
