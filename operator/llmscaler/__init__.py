"""A Kubernetes operator that scales LLM deployments without losing a request."""
