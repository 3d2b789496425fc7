import pytest

from llmscaler.api.sidecar import Load, Placement, SidecarState
from llmscaler.metrics_api.values import METRICS, Leader, MissingError, of_deployment, of_pod

IN_FLIGHT, QUEUED, KV_CACHE = METRICS.values()
PLACEMENT = Placement(rank_ips=["leader", "x", "y"], node_ips=[], gpus=3)
LOAD = Load(in_flight=10, queued=2, waiting_in_engine=4, kv_cache=0.8)
ELASTIC = Leader("e", True, SidecarState(serving=True, load=LOAD, placement=PLACEMENT))
IDLE = Leader("i", True, SidecarState(serving=True, load=Load(kv_cache=0)))
LOADING = Leader("l", False, None)


def test_counts_add_up_and_the_cache_is_averaged_over_ranks():
    values = [of_deployment(metric, [ELASTIC, IDLE, LOADING]) for metric in METRICS.values()]
    assert values == pytest.approx([12, 6, 0.6])


def test_a_pod_of_an_elastic_engine_gets_its_ranks_share():
    assert [of_pod(metric, "x", ELASTIC.state) for metric in METRICS.values()] == [4, 2, 0.8]
    assert of_pod(IN_FLIGHT, "holds no rank", ELASTIC.state) is None


@pytest.mark.parametrize(
    ("metric", "leaders"),
    [
        (IN_FLIGHT, [ELASTIC, Leader("silent", True, None)]),
        (IN_FLIGHT, [LOADING]),
        (KV_CACHE, [Leader("a", True, SidecarState(serving=True))]),
        (QUEUED, [Leader("a", True, SidecarState(serving=True, load=Load(in_flight=1)))]),
    ],
)
def test_missing_data_is_an_error_never_zero(metric, leaders):
    with pytest.raises(MissingError):
        of_deployment(metric, leaders)
