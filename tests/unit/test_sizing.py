from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmscaler.plan.groups import sizing
from tests.builders import spec


def elastic(least, most, per_pod=1):
    fields = {"minRanksPerEngine": least, "maxRanksPerEngine": most, "ranksPerPod": per_pod}
    return spec(elastic=fields)


@st.composite
def shapes(draw):
    per_pod = draw(st.integers(1, 4))
    least = draw(st.integers(2 if per_pod == 1 else 1, 5))
    return elastic(least * per_pod, draw(st.integers(least, 8)) * per_pod, per_pod)


@pytest.mark.parametrize(
    ("shape", "asked", "had"),
    [
        (spec(), 7, 7),
        (elastic(2, 4), 0, 0),
        (elastic(2, 4), 1, 2),
        (elastic(2, 4), 5, 5),
        (elastic(4, 5), 6, 8),
        (elastic(2, 8, 2), 3, 3),
    ],
)
def test_a_size_that_cannot_be_had_is_rounded_up(shape, asked, had):
    assert sizing.reachable(shape, asked) == had


@pytest.mark.parametrize(
    ("total", "sizes", "shares"),
    [(7, [4, 2], [4, 3]), (5, [3, 4], [3, 2]), (6, [4, 0], [4, 2]), (5, [4, 0], [3, 2])],
)
def test_few_engines_are_disturbed(total, sizes, shares):
    assert sizing.share_out(elastic(2, 4), total, sizes) == shares


@given(shapes(), st.integers(0, 100), st.lists(st.integers(0, 10), max_size=12))
def test_every_size_maps_to_legal_engines_and_then_stays_put(shape, asked, pods):
    total = sizing.reachable(shape, asked)
    count = sizing.engine_count(shape, total, len(pods))
    sizes = [each * shape.ranks_per_pod for each in pods + [0] * count][:count]
    shares = sizing.share_out(shape, total, sizes)
    assert sum(shares) == total >= asked
    assert all(shape.min_ranks <= each <= shape.max_ranks for each in shares)
    assert sizing.engine_count(shape, total, count) == count
    assert sizing.share_out(shape, total, shares) == shares


def test_idle_gpus_in_a_pod_are_used_before_a_pod_is_added():
    assert sizing.share_out(elastic(4, 8, 4), 10, [4, 5]) == [4, 6]


def test_an_engine_that_is_moving_anyway_takes_the_difference():
    assert sizing.share_out(elastic(2, 8), 9, [3, 5], moving={1}) == [3, 6]


@given(st.lists(st.integers(2, 6), min_size=1, max_size=5), st.data())
def test_no_other_choice_disturbs_fewer_engines(sizes, data):
    total = data.draw(st.integers(2 * len(sizes), 6 * len(sizes)))
    others = (each for each in product(range(2, 7), repeat=len(sizes)) if sum(each) == total)

    def disturbed(shares):
        return sum(old != new for old, new in zip(sizes, shares, strict=True))

    assert disturbed(sizing.share_out(elastic(2, 6), total, sizes)) == min(map(disturbed, others))
