# Hardware: one GPU of 24 GB for each replica, on any network.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-4B
  engine:
    resources:
      # The disk is for the weights.
      requests: {cpu: 2, memory: 12Gi, ephemeral-storage: 20Gi}
