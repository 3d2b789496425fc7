"""Inference servers, one file each behind `base.Engine`."""

from llmscaler.api.engine import EngineType
from llmscaler.engines.base import ElasticEngine, Engine
from llmscaler.engines.vllm import Vllm

ELASTIC_ENGINES: dict[EngineType, ElasticEngine] = {"vllm": Vllm()}
ENGINES: dict[EngineType, Engine] = {**ELASTIC_ENGINES}
