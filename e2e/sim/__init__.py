"""Simulated GPUs, vLLM and Ray. See docs/development/testing.md."""
