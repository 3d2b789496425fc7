# Hardware: one GPU of 24 GB for each replica. Needs Kubernetes 1.34 and NVIDIA's DRA driver.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-4B
  engine:
    resources:
      requests: {cpu: 2, memory: 12Gi, ephemeral-storage: 20Gi}
  gpu:
    deviceClassName: gpu.nvidia.com
