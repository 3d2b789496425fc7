"""Inference servers, one file each behind `base.Engine`."""

from llmscaler.api.engine import EngineType
from llmscaler.engines.base import ElasticEngine, Engine
from llmscaler.engines.custom import Custom
from llmscaler.engines.dynamo import Dynamo
from llmscaler.engines.sglang import Sglang
from llmscaler.engines.vllm import Vllm

ELASTIC_ENGINES: dict[EngineType, ElasticEngine] = {"vllm": Vllm(), "dynamo": Dynamo()}
ENGINES: dict[EngineType, Engine] = {**ELASTIC_ENGINES, "sglang": Sglang(), "custom": Custom()}
