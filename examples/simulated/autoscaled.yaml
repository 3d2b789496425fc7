# For the local cluster (`make up`). The times are short so that there is something to watch.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: autoscaled
spec:
  model: sim
  autoscaling:
    minReplicas: 0
    maxReplicas: 4
    targetConcurrency: 8
    stabilizationSeconds: 15
    idleSeconds: 30
