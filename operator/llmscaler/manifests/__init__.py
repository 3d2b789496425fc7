"""Builds Kubernetes objects from a spec. Pure."""
