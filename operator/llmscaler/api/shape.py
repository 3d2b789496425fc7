"""The shapes of engine that cannot work, as CEL rules on a spec."""

from llmscaler.api import owned_flags


def _size(field: str) -> str:
    return f"(has(self.engine.{field}) ? self.engine.{field} : 1)"


_DATA, _PIPELINE, _NODES = map(_size, ("dataParallel", "pipelineParallel", "nodes"))
_SHARDS = f"self.engine.tensorParallel * {_PIPELINE}"
_HAS_GPUS_PER_RANK = "has(self.gpu.perRank) && self.gpu.perRank > 0"
_PER_RANK = f"({_HAS_GPUS_PER_RANK} ? self.gpu.perRank : {_SHARDS})"
_IS_PLAIN = f"{_DATA} * {_PIPELINE} * {_NODES} == 1"
_MORE_GPUS = f"^({owned_flags.PIPELINE.flags}|{owned_flags.PREFILL_CONTEXT.flags})(=|$)"

RULES = (
    (
        f"({_PER_RANK} * {_DATA}) % {_NODES} == 0",
        "engine.nodes must divide an engine's GPUs, which are tensorParallel x pipelineParallel "
        "x dataParallel (or gpu.perRank x dataParallel)",
    ),
    (
        f"self.engine.type != 'vllm' || {_DATA} % {_NODES} == 0 || {_NODES} % {_DATA} == 0",
        "vLLM gives a pod whole ranks, or a rank whole pods: one of engine.dataParallel and "
        "engine.nodes must divide the other",
    ),
    (
        f"self.engine.type != 'sglang' || {_PIPELINE} % {_NODES} == 0"
        f" || {_NODES} % {_PIPELINE} == 0",
        "SGLang gives a pod whole stages, or a stage whole pods: one of engine.pipelineParallel "
        "and engine.nodes must divide the other",
    ),
    (
        f"self.engine.type == 'custom' || {_IS_PLAIN} || {_PER_RANK} >= {_SHARDS}",
        "a rank takes engine.tensorParallel x engine.pipelineParallel GPUs, and gpu.perRank is "
        "less: remove it",
    ),
    (
        f"!has(self.elastic) || {_IS_PLAIN}",
        "an elastic engine has no fixed shape: remove elastic, or engine.dataParallel, "
        "engine.pipelineParallel and engine.nodes",
    ),
    (
        f"self.engine.type != 'dynamo' || {_DATA} * {_NODES} == 1",
        "a dynamo engine has one rank in one pod, unless it is elastic: remove "
        "engine.dataParallel and engine.nodes",
    ),
    (
        f"!({_HAS_GPUS_PER_RANK}) || self.gpu.perRank >= 2 * self.engine.tensorParallel"
        " || self.engine.type == 'custom' || !has(self.engine.args) || has(self.podTemplate)"
        " || self.engine.args.exists(arg, arg.matches('(^|=)1$|[$]'))"
        f" || self.engine.args.all(arg, !arg.matches('{_MORE_GPUS}'))",
        "engine.args: a parallelism flag needs more GPUs than gpu.perRank: remove gpu.perRank",
    ),
    owned_flags.PIPELINE.rule(
        "self.engine", unless=f"(!has(self.engine.pipelineParallel) && {_NODES} == 1)"
    ),
    owned_flags.NODES.rule("self.engine", unless=f"{_NODES} == 1"),
)
