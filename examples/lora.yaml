# Hardware: one GPU of 24 GB for each replica. Needs a claim `models` that holds the adapters.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-4B
  engine:
    # How many can be in one batch, and the largest rank.
    args: [--max-loras=4, --max-lora-rank=64]
    resources:
      requests: {cpu: 2, memory: 12Gi}
  cache:
    claimName: models
  lora:
    # Changing this list restarts nothing.
    adapters:
      - {name: sql, source: /cache/adapters/sql-v2}
      - {name: support, source: /cache/adapters/support-v1}
