apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-8B
