"""`llmscaler status`."""
