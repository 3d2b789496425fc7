"""For how long a rejection is remembered."""

import pytest

from llmscaler.controller.rejections import Rejections
from llmscaler.kube.kinds import SERVICES
from llmscaler.state.world import Problem, Rejection
from tests.builders import NOW

KEY = ("ns", "llm")
REJECTION = Rejection(Problem("ServiceRejected", "no"), NOW)


def body(uid="uid", **spec):
    return {"metadata": {"uid": uid}, "spec": {"model": "m", "replicas": 1, **spec}}


@pytest.mark.parametrize(
    ("later", "holds"),
    [(body(replicas=2), True), (body(model="other"), False), (body("new"), False), (None, False)],
)
def test_it_outlasts_only_a_change_of_size_and_reading_forgets_nothing(later, holds):
    rejections, expected = Rejections(), {SERVICES: REJECTION} if holds else {}
    rejections.follow(KEY, body())
    rejections.add(KEY, SERVICES, REJECTION)
    assert rejections.of(KEY, later) == expected
    assert rejections.of(KEY, body()) == {SERVICES: REJECTION}
    rejections.follow(KEY, later)
    assert rejections.of(KEY, body()) == expected
