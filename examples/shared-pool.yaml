# Two models on one pool of GPUs. When `chat` grows, the scheduler evicts pods of `batch`, which
# drain first and come back once there is room.
# Hardware: GPUs of 24 GB, one for each replica.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: interactive
value: 1000
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: background
value: 100
preemptionPolicy: Never
---
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: chat
spec:
  model: Qwen/Qwen3-4B
  engine:
    resources:
      requests: {cpu: 2, memory: 12Gi, ephemeral-storage: 20Gi}
  autoscaling: {minReplicas: 1, maxReplicas: 6}
  podTemplate:
    spec: {priorityClassName: interactive}
---
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: batch
spec:
  model: Qwen/Qwen3-1.7B
  engine:
    resources:
      requests: {cpu: 2, memory: 12Gi, ephemeral-storage: 20Gi}
  # Its requests wait here while it has no GPU, and its replies move off a pod that is evicted.
  balancer: {queueTimeoutSeconds: 3600}
  autoscaling: {minReplicas: 0, maxReplicas: 6}
  # `chat` waits for this drain.
  drain: {timeoutSeconds: 30}
  podTemplate:
    spec: {priorityClassName: background}
