"""A router outside llmscaler that keeps its own list of members."""

from typing import Literal

from pydantic import ConfigDict, Field

from llmscaler.api.base import Model, rules

RouterType = Literal["ascend", "sglang"]
RouterRole = Literal["prefill", "decode", "regular"]


class Router(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "self.type != 'ascend' || self.role != 'regular'",
                "the ascend proxy has no regular members: set role to prefill or decode",
            )
        )
    )

    type: RouterType
    """The vllm-ascend load-balance proxy, or the SGLang router."""
    service: str = Field(max_length=63, pattern="^[a-z]([-a-z0-9]*[a-z0-9])?$")
    """A Service in the same namespace. Each pod that it selects is given the members."""
    port: int | None = Field(None, ge=1, le=65535)
    """The Service's port, if it has several."""
    role: RouterRole = "regular"
    """What the router uses these pods for."""
