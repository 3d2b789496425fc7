"""A stand-in for vllm-ascend's load-balance proxy, with its traps."""
