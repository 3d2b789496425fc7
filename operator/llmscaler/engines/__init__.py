"""Inference servers, one file each behind `base.Engine`."""

from llmscaler.api.engine import EngineType
from llmscaler.api.spec import Elastic, Revision
from llmscaler.engines.base import ElasticEngine, Engine
from llmscaler.engines.custom import Custom
from llmscaler.engines.dynamo import Dynamo
from llmscaler.engines.runtimes.agents import Agents
from llmscaler.engines.runtimes.base import Runtime
from llmscaler.engines.runtimes.ray import Ray
from llmscaler.engines.sglang import Sglang
from llmscaler.engines.vllm import Vllm

ELASTIC_ENGINES: dict[EngineType, ElasticEngine] = {"vllm": Vllm(), "dynamo": Dynamo()}
ENGINES: dict[EngineType, Engine] = {**ELASTIC_ENGINES, "sglang": Sglang(), "custom": Custom()}


def runtime_of(revision: Revision) -> Runtime | None:
    """None where the engine starts all of its own processes."""
    return runtime_for(revision.elastic) if revision.elastic else None


def runtime_for(elastic: Elastic | None) -> Runtime:
    """The pods of an older operator name none, and have Ray."""
    return Agents() if elastic and elastic.backend == "mp" else Ray()
