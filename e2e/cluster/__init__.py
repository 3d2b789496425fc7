"""Real Kubernetes clusters for tests and demos. See docs/test-bed.md."""
