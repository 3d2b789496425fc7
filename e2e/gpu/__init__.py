"""Tests that need an NVIDIA GPU with nothing else on it."""
