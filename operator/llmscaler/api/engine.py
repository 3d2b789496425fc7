"""The part of a spec that names the inference server and how it is started."""

from typing import Annotated, Literal

from pydantic import Field

from llmscaler.api.base import Json, Model, rules

EngineType = Literal["vllm"]
Word = Annotated[str, Field(max_length=4096)]
Quantities = dict[str, int | str]

_OUR_FLAGS = (
    "^(-tp|-dp|--(host|port|uds|tensor.parallel.size|data.parallel.size(.local)?"
    "|api.server.count|elastic.ep.max.dp.size))(=|$)"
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
    value_from: Json | None = None
    """Where its value comes from, as in a container."""


class Resources(Model):
    requests: Quantities | None = None
    """As in a container."""
    limits: Quantities | None = None
    """As in a container. The GPU limit is added from `gpu`."""


class Engine(Model):
    type: EngineType = "vllm"
    """The inference server."""
    image: str | None = Field(None, min_length=1)
    """The engine's image. The default is set in the chart. `elastic` needs Ray in it."""
    command: list[Word] | None = Field(None, min_length=1, max_length=64)
    """Replaces `vllm serve`. The model and the flags follow it."""
    args: list[Word] | None = Field(
        None,
        max_length=128,
        json_schema_extra=rules(
            (
                f"self.all(arg, !arg.matches('{_OUR_FLAGS}'))",
                "llmscaler sets the host, port and parallel sizes: remove that flag, and use "
                "engine.tensorParallel, replicas, elastic or service.port",
            )
        ),
    )
    """Further flags for the engine, one word per item."""
    env: list[EnvVar] | None = None
    """Further environment variables for the engine."""
    resources: Resources | None = None
    """CPU and memory of the engine's container."""
    tensor_parallel: int = Field(1, ge=1, le=64)
    """How many GPUs one rank is split over."""
    hf_token_secret_ref: SecretKeyRef | None = None
    """A Hugging Face token, for gated models."""
    api_key_secret_ref: SecretKeyRef | None = None
    """The API key that the engine demands of clients."""
