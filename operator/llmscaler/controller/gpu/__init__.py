"""Reads GPUs, and taints nodes for leaks."""
