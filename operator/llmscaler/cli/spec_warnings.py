"""What the API server accepts, but is unlikely to work well. `doctor` and `render` say it."""

import re
from collections.abc import Iterator

from llmscaler.api import names, owned_flags
from llmscaler.api.base import Json
from llmscaler.api.spec import Spec

# An administrator names the resource, so these are only the usual names.
_RDMA = re.compile(
    r"rdma|infiniband|roce|mlnx|mellanox|hca|sriov|hostdev|[/_-](efa|ib)(?![a-z])", re.IGNORECASE
)
_ENGINE_QUEUE = re.compile(r"num_requests_waiting|num_queue_reqs|queued_requests|queue_time")
# Each of these NPUs has a RoCE port of its own.
_HAS_OWN_NETWORK = "huawei.com/"


def spec_warnings(spec: Spec, pod_defaults: Json) -> Iterator[str]:
    yield from _of_the_shape(spec, pod_defaults)
    queries = spec.autoscaling.queries if spec.balancer and spec.autoscaling else None
    if any(_ENGINE_QUEUE.search(each.query) for each in queries or []):
        yield (
            "a query reads the engines' own queues, which a balancer keeps nearly empty: use "
            f"{names.QUEUED_METRIC}"
        )
    if spec.drain.move_after_seconds is not None and not spec.balancer:
        yield "drain.moveAfterSeconds has no effect: only a balancer moves replies"
    if spec.balancer and spec.routers:
        yield "routers send past the balancer, and can starve its queue: use one or the other"
    disaggregated = any(r.type == "sglang" and r.role != "regular" for r in spec.routers or [])
    if disaggregated and spec.engine.type != "custom":
        cause = (
            "SGLang's bootstrap server listens on loopback, where no decode pod reaches it"
            if spec.engine.type == "sglang"
            else "this engine ignores that router's bootstrap fields"
        )
        yield f"no KV cache is transferred behind the sglang router, as {cause}: use role regular"


def _of_the_shape(spec: Spec, pod_defaults: Json) -> Iterator[str]:
    engine = spec.engine
    # Stages pass each other little, so a pipeline can do without.
    spans_pods = spec.pods_for(spec.max_ranks) > engine.pipeline_stages and spec.gpus_per_pod > 0
    if spans_pods and not _asks_for_rdma(spec, pod_defaults):
        instead = (
            "raise elastic.ranksPerPod to maxRanksPerEngine"
            if spec.elastic
            else "give each node a stage with engine.pipelineParallel"
        )
        yield (
            "an engine can span pods that ask for no RDMA device, so every MoE layer would cross "
            f"the pod network over TCP: add one to engine.resources, or {instead}"
        )
    for owned in (owned_flags.PIPELINE, owned_flags.NODES):
        # These two say nothing of other nodes.
        args = [each for each in engine.args or [] if not re.match("-dp|--data", each)]
        if owned.is_among(args, engine.type):
            yield f"engine.args: llmscaler can set {owned.advice}"
    if engine.topology_key and spec.nodes == 1:
        yield "engine.topologyKey has no effect without engine.nodes"


def _asks_for_rdma(spec: Spec, pod_defaults: Json) -> bool:
    own = spec.engine.resources.to_dict() if spec.engine.resources else {}
    fields = list(_fields([own, spec.pod_template, pod_defaults]))
    limits = (value for name, value in fields if name == "limits" and isinstance(value, dict))
    return (
        spec.gpu.resource.startswith(_HAS_OWN_NETWORK)
        or any(_RDMA.search(resource) for each in limits for resource in each)
        # What a claim stands for is not in the pod.
        or any(name == "resourceClaims" and value for name, value in fields)
    )


def _fields(value: object) -> Iterator[tuple[str, object]]:
    """At any depth, since nothing has checked a template's shape."""
    if isinstance(value, dict):
        yield from value.items()
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _fields(each)
