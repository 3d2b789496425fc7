# Gives its GPUs back after 15 idle minutes. The next request is held while the model loads.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-8B
  autoscaling:
    minReplicas: 0
    maxReplicas: 4
    idleSeconds: 900
    # Clients and gateways must be willing to wait as long.
    wakeTimeoutSeconds: 600
  # Or each wake-up downloads the weights again.
  cache:
    claimName: models
