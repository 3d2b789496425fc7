"""Inference servers, one file each behind `base.Engine`."""

from llmscaler.api.spec import EngineType
from llmscaler.engines.base import Engine
from llmscaler.engines.vllm import Vllm

ENGINES: dict[EngineType, Engine] = {"vllm": Vllm()}
