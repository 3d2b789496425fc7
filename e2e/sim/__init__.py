"""Simulated GPUs, vLLM and Ray. See docs/simulator.md."""
