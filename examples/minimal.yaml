# Hardware: one GPU of 24 GB for each replica, on any network.
# For real use, request CPU and memory too, as the other examples do.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-4B
