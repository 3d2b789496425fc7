# Needs nothing installed. Leave `replicas` out, or each apply would reset it.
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
    minReplicas: 1
    maxReplicas: 8
    targetConcurrency: 32
    targetKvCachePercent: 80
