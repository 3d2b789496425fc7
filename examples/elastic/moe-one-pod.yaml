# One engine of 2 to 4 ranks in one pod, which keeps all four GPUs at every size.
# Hardware: four GPUs of 80 GB on one node, best with NVLink, on any network.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: moe-one-pod
spec:
  model: Qwen/Qwen3-30B-A3B
  replicas: 2
  engine:
    image: registry.example.com/vllm-ray:v0.33.0
    # A resize needs GPU memory of its own.
    args: [--gpu-memory-utilization=0.8]
    resources:
      requests: {cpu: 16, memory: 128Gi}
  elastic:
    minRanksPerEngine: 2
    maxRanksPerEngine: 4
    ranksPerPod: 4
