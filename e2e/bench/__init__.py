"""Benchmarks: each measures llmscaler beside what users run today."""
