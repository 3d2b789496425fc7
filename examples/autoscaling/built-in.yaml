# Needs nothing installed. Leave `replicas` out, or each apply would reset it.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-8B
  autoscaling:
    minReplicas: 1
    maxReplicas: 8
    targetConcurrency: 32
    targetKvCachePercent: 80
