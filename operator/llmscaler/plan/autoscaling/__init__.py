"""Chooses `spec.replicas` from the load."""
