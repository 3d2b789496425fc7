"""Reports, read-only, which GPUs a pod has and what is on them."""
