"""Stands in for vLLM 0.33's GPU worker: holds simulated GPU memory, and counts in tokens."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch
from torch import distributed
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from e2e.real.stand_in.model import token_id
from e2e.sim.gpu.memory import TOTAL_MIB, allocate, visible_devices

STEP_SECONDS = 0.05
COMMIT_SECONDS = 1.0
# How long a load takes in this pod, if a test has said. A variable would reach every pod.
LOAD_SECONDS_FILE = Path("/tmp/load-seconds")
KV_CACHE_BYTES = 64 << 20
# Longer than any of vLLM's own waits, so that it is vLLM that decides how a fault ends.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


class ExpertGroup:
    """The workers of all ranks. Where a GPU exchanges tensors, they only wait for each other."""

    def __init__(self, host: str, port: int, rank: int, size: int) -> None:
        store = distributed.PrefixStore("experts", _coordination_store(host, port))
        self._group = distributed.ProcessGroupGloo(store, rank, size, COLLECTIVE_TIMEOUT)

    def exchange(self) -> None:
        self._group.allreduce([torch.zeros(1)]).wait()


class StandInWorker(WorkerBase):  # type: ignore[misc]
    def init_device(self) -> None:
        parallel = self.parallel_config
        self._dp_rank: int = parallel.data_parallel_rank
        self._prompt_lengths: dict[str, int] = {}
        self._first_new: dict[str, int] = {}
        self._background = ThreadPoolExecutor(max_workers=1)
        self._next_group: Future[ExpertGroup] = Future()
        first = [os.environ.get("CUDA_VISIBLE_DEVICES", "0")]
        for index in ray.get_gpu_ids() if ray.is_initialized() else first:
            mib = int(TOTAL_MIB * self.cache_config.gpu_memory_utilization)
            allocate(visible_devices()[int(index)], mib)
        self._group = ExpertGroup(
            parallel.data_parallel_master_ip,
            parallel._coord_store_port,
            self._dp_rank,
            parallel.data_parallel_size,
        )

    def load_model(self) -> None:
        if LOAD_SECONDS_FILE.exists():
            seconds = float(LOAD_SECONDS_FILE.read_text())
            LOAD_SECONDS_FILE.unlink()
            time.sleep(seconds)

    def get_supported_tasks(self) -> tuple[str]:
        return ("generate",)

    def supports_draft_weight_updates(self) -> bool:
        return False

    def get_kv_cache_spec(self) -> dict[str, Any]:
        block_size = self.cache_config.block_size
        spec = FullAttentionSpec(
            block_size=block_size, num_kv_heads=1, head_size=64, dtype=torch.half
        )
        return {"attention": spec}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return list(KVCacheLayout.__members__)

    def determine_available_memory(self) -> int:
        return KV_CACHE_BYTES

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """The scheduler keeps the books of the KV cache, and no tensor is needed."""

    def reset_encoder_cache(self) -> None:
        """There is no encoder."""

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(0, 0)

    def execute_dummy_batch(self) -> None:
        self._group.exchange()
        time.sleep(STEP_SECONDS)

    def execute_model(self, batch: Any) -> Any:
        """None tells vLLM to call `sample_tokens` next."""
        for request in batch.finished_req_ids:
            self._prompt_lengths.pop(request, None)
            self._first_new.pop(request, None)
        if not batch.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self.execute_dummy_batch()
        self._batch = batch
        return None

    def sample_tokens(self, grammar_output: Any) -> Any:
        batch, running = self._batch, self._batch.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for new in batch.scheduled_new_reqs:
            computed[new.req_id] = new.num_computed_tokens
            # A reply that has moved has its own words in the prompt, and counts on from them.
            others = sum(token < token_id(0, 1) for token in new.prompt_token_ids)
            self._prompt_lengths.setdefault(new.req_id, others)
            self._first_new.setdefault(new.req_id, len(new.prompt_token_ids) - others + 1)
        # Below the first new one while a prompt is still being read.
        positions = {
            request: computed[request] + tokens - self._prompt_lengths[request] + 1
            for request, tokens in batch.num_scheduled_tokens.items()
        }
        return ModelRunnerOutput(
            req_ids=list(positions),
            req_id_to_index={request: index for index, request in enumerate(positions)},
            sampled_token_ids=[
                [token_id(self._dp_rank, position)] if position >= self._first_new[request] else []
                for request, position in positions.items()
            ],
        )

    def elastic_ep_execute(self, command: str, *arguments: Any) -> str | None:
        match command, arguments:
            case "start_async", ("prepare_reconfiguration", request, _):
                return self._prepare_in_background(request)
            case "clear_async", ():
                self._next_group.result()
            case "load_model", ():
                self.load_model()
            case "prepare_new_worker", ():
                self._group.exchange()  # it receives the weights
            case "warmup_new_worker", ():
                pass
            case "commit_scale_up", (was_serving,):
                self._switch_to(self._next_group.result() if was_serving else self._group)
            case "commit_scale_down", (_, is_removed):
                self._group.exchange()  # the experts leave the ranks that go
                if not is_removed:
                    self._switch_to(self._next_group.result())
            case _:
                raise NotImplementedError(f"{command}{arguments}")
        return None

    def _prepare_in_background(self, request: Any) -> str:
        """Returns the key that is set in the new group's store once that is over."""
        address = request.new_data_parallel_master_ip, request.coord_store_port
        key = f"prepared/{self._dp_rank}"

        def prepare() -> ExpertGroup:
            group = ExpertGroup(*address, self._dp_rank, request.new_data_parallel_size)
            group.exchange()  # it sends the weights
            return group

        self._next_group = self._background.submit(prepare)
        self._next_group.add_done_callback(lambda _: _coordination_store(*address).set(key, "1"))
        return key

    def _switch_to(self, group: ExpertGroup) -> None:
        self._group = group
        time.sleep(COMMIT_SECONDS)
        group.exchange()


def _coordination_store(host: str, port: int) -> Any:
    return distributed.TCPStore(host, port, is_master=False, wait_for_workers=False)
