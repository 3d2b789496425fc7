"""Real Kubernetes clusters for tests and demos. See docs/development/testing.md."""
