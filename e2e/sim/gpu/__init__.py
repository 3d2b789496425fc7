"""Simulated GPUs: their memory, their driver library and their device plugin."""
