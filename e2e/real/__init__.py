"""`make e2e-real`: real vLLM on CPU in the pods. See docs/development/testing.md."""
