"""Kubernetes, as plain dictionaries: a client, a cache and a Lease."""
