"""The stand-in `vllm` command."""
