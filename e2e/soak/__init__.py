"""Chaos on the real cluster."""
