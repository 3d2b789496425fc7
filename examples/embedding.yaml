# Hardware: one GPU of 16 GB for each replica, on any network.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: embedding
spec:
  model: Qwen/Qwen3-Embedding-0.6B
  engine:
    args: [--runner=pooling]
    resources:
      requests: {cpu: 2, memory: 8Gi}
  health:
    # It cannot generate, so the default probe would first be refused.
    probe: embed
  drain:
    timeoutSeconds: 30
