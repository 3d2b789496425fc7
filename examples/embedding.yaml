apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: embedding
spec:
  model: Qwen/Qwen3-Embedding-0.6B
  engine:
    args: [--runner=pooling]
  health:
    # It cannot generate, so the default probe would never pass.
    probe: embed
  drain:
    timeoutSeconds: 30
