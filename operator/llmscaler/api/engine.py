"""The part of a spec that names the inference server and how it is started."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, StrictFloat, StrictInt

from llmscaler.api import command_line, extra_paths, owned_flags
from llmscaler.api.base import Fragment, Model, rules
from llmscaler.api.extra_paths import ExtraPath

EngineType = Literal["vllm", "sglang", "dynamo", "custom"]
Word = Annotated[str, Field(max_length=4096)]
Quantities = dict[str, StrictInt | StrictFloat | str]


_RULES = rules(
    (
        "self.type != 'custom' || has(self.image)",
        "engine.image: a custom engine has no default image, so name yours",
    ),
    *(each.rule("self") for each in owned_flags.ALWAYS),
    *command_line.RULES,
    extra_paths.RULE,
)


class SecretKeyRef(Model):
    name: str = Field(min_length=1)
    """A Secret in the same namespace."""
    key: str = Field(min_length=1)
    """The key in that Secret."""


class EnvVar(Model):
    name: str = Field(min_length=1)
    """The variable's name."""
    value: str | None = None
    """Its value."""
    value_from: Fragment | None = None
    """Where its value comes from, as in a container."""


class Resources(Model):
    requests: Quantities | None = None
    """As in a container."""
    limits: Quantities | None = None
    """As in a container. The GPU limit comes from `gpu` and the parallel sizes."""


class Engine(Model):
    model_config = ConfigDict(json_schema_extra=_RULES)

    type: EngineType = "vllm"
    """The inference server. `custom` is any that speaks OpenAI's API: it must listen on
    $(LLMSCALER_HOST) and $(LLMSCALER_PORT), and finds the model in $(LLMSCALER_MODEL)."""
    image: str | None = Field(None, min_length=1)
    """The engine's image. The default is set in the chart. See also `elastic.backend`."""
    command: list[Word] | None = Field(None, min_length=1, max_length=64)
    """Replaces `vllm serve`, `sglang serve` or `python3 -m dynamo.vllm`; the model and the flags
    follow it. For `custom` it replaces the image's entrypoint."""
    args: list[Word] | None = Field(None, max_length=128)
    """Further flags for the engine, one word per item."""
    env: list[EnvVar] | None = None
    """Further environment variables for the engine."""
    resources: Resources | None = None
    """CPU and memory of the engine's container."""
    tensor_parallel: int = Field(1, ge=1, le=64)
    """How many GPUs each layer is split over."""
    pipeline_parallel: int | None = Field(None, ge=1, le=64)
    """How many stages the layers are split into. A rank takes `tensorParallel` GPUs for each."""
    data_parallel: int | None = Field(None, ge=1, le=1024)
    """A fixed number of ranks in each engine, which then counts as one replica."""
    nodes: int | None = Field(None, ge=1, le=64)
    """How many pods the GPUs of one engine are split over, evenly. They start, drain and are
    replaced together."""
    topology_key: str | None = Field(None, min_length=1, max_length=317)
    """With `nodes`: a node label, such as topology.kubernetes.io/zone. The pods of one engine run
    where it has one value."""
    hf_token_secret_ref: SecretKeyRef | None = None
    """A Hugging Face token, for gated models."""
    api_key_secret_ref: SecretKeyRef | None = None
    """The API key that clients must send."""
    extra_paths: list[ExtraPath] | None = Field(None, min_length=1, max_length=32)
    """Further paths to pass to the engine as inference, such as a plugin's. Each is plain text, in
    which a segment after the first may be `*`, for any one segment."""

    @property
    def pipeline_stages(self) -> int:
        return self.pipeline_parallel or owned_flags.PIPELINE.size_in(self.args or [], self.type)

    @property
    def shards(self) -> int:
        """How many GPUs a rank is split over."""
        context = owned_flags.PREFILL_CONTEXT.size_in(self.args or [], self.type)
        return self.tensor_parallel * self.pipeline_stages * context
