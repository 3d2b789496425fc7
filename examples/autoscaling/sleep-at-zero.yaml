# Gives its GPUs back after 15 idle minutes. The next request is held while the model loads.
# Hardware: one GPU of 24 GB for each replica, on any network.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-4B
  engine:
    resources:
      requests: {cpu: 2, memory: 10Gi}
  autoscaling:
    minReplicas: 0
    maxReplicas: 4
    idleSeconds: 900
    # Clients and gateways must be willing to wait as long.
    wakeTimeoutSeconds: 600
  # Or each wake-up downloads the weights again.
  cache:
    claimName: models
