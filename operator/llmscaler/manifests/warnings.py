"""What the API server accepts, but is unlikely to work well."""

import re
from collections.abc import Iterator

from llmscaler.api import command_line, names, owned_flags, templates
from llmscaler.api.base import Json
from llmscaler.api.spec import Spec
from llmscaler.engines.base import flag_value

# An administrator names the resource, so these are only the usual names.
_RDMA = re.compile(
    r"rdma|infiniband|roce|mlnx|mellanox|hca|sriov|hostdev|[/_-](efa|ib)(?![a-z])", re.IGNORECASE
)
_ENGINE_QUEUE = re.compile(r"num_requests_waiting|num_queue_reqs|queued_requests|queue_time")
_ACCELERATOR = re.compile(r"/(gpu|mig-.*|gaudi|Ascend.*|neuron|tpu|i915|xe)$")
# Each of these NPUs has a RoCE port of its own.
_HAS_OWN_NETWORK = "huawei.com/"


def spec_warnings(spec: Spec, pod_defaults: Json) -> Iterator[str]:
    yield from _of_the_resources(spec, pod_defaults)
    yield from _of_the_command(spec)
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


def _of_the_resources(spec: Spec, pod_defaults: Json) -> Iterator[str]:
    own, ours = spec.engine.resources.to_dict() if spec.engine.resources else {}, spec.gpu.resource
    limit = 0 if spec.gpu.device_class_name else spec.gpus_per_pod
    for kind, amounts in own.items():
        for name, amount in amounts.items():
            if name == ours and spec.gpus_per_pod and str(amount) != str(limit):
                yield (
                    f"engine.resources.{kind} has {amount} {name}, but the pod asks for {limit}: "
                    "remove that, and set engine.tensorParallel or gpu.perRank"
                )
            elif name == ours and not spec.gpus_per_pod:
                yield f"engine.resources.{kind} has {name}, but gpu.perRank is 0: remove both"
            elif name != ours and limit and kind == "limits" and _ACCELERATOR.search(name):
                yield f"the pod asks for both {name} and {ours}: move that name to gpu.resource"
    given = (spec.pod_template, pod_defaults)
    others = [templates.container(each, names.ENGINE_CONTAINER).get("resources") for each in given]
    named = {name for name, _ in _fields([own, others])}
    if missing := " or ".join(name for name in ("cpu", "memory") if name not in named):
        yield (
            f"the engine requests no {missing}, so it may get too small a node and is evicted "
            "first: set engine.resources.requests"
        )
    imaged = {each.get("name") for each in templates.containers(pod_defaults)}
    for each in templates.containers(spec.pod_template):
        if not (each.get("image") or each.get("name") in [names.ENGINE_CONTAINER, *imaged]):
            yield f"podTemplate: container {each.get('name')} has no image: ours is named engine"


def _of_the_command(spec: Spec) -> Iterator[str]:
    engine, command, args = spec.engine, spec.engine.command or [], spec.engine.args or []
    if engine.type == "custom":
        return
    container = templates.container(spec.pod_template, names.ENGINE_CONTAINER)
    if container.get("command"):
        yield "podTemplate: the engine's command is ignored there: use engine.command"
    for probe in (each for each in ("livenessProbe", "startupProbe") if container.get(each)):
        yield f"podTemplate: a {probe} can kill an engine that loads or drains: use spec.health"
    if command and re.search(command_line.SHELL, command[0]):
        if any(re.fullmatch("-[a-z]*c", w) for w in command) and "@" not in " ".join(command):
            yield 'engine.command: the script drops the model and all flags, unless it uses "$@"'
    elif command[-1:] != ["--model"] and (owned := owned_flags.first_among(command, engine.type)):
        yield f"engine.command: llmscaler sets {owned.advice}"
    if (model := flag_value([*command, *args], "--model")) not in (None, spec.model, *args[:1]):
        yield f"--model makes the engine serve {model}, and not spec.model: remove that flag"
    if any(re.match(r"--[\w.-]+=[^\s{\[]*\s+--[a-z]", arg) for arg in args):
        yield "engine.args: an item holds several flags, which count as one value: split it"
    if 0 < spec.gpus_per_rank < engine.shards:
        yield (
            f"a rank is split over {engine.shards} GPUs, but gpu.perRank asks for "
            f"{spec.gpus_per_rank}: remove it"
        )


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
