# One engine of 2 to 8 pods, resized in place. Build the image from the Dockerfile beside this file.
# Hardware: one GPU of 80 GB for each pod, and an RDMA network (InfiniBand or RoCE) between them.
# See docs/resizing.md, and moe-one-pod.yaml for a cluster with no RDMA.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: moe
spec:
  # At 2 ranks each GPU holds 32 GB of its weights.
  model: Qwen/Qwen3-30B-A3B
  replicas: 2
  engine:
    image: registry.example.com/vllm-ray:v0.33.0
    # A resize needs GPU memory of its own.
    args: [--gpu-memory-utilization=0.8]
    resources:
      requests: {cpu: 6, memory: 48Gi}
      # Use the name that your RDMA device plugin gives it.
      limits: {rdma/ib: 1}
  elastic:
    minRanksPerEngine: 2
    maxRanksPerEngine: 8
  podTemplate:
    spec:
      containers:
        - name: engine
          securityContext:
            # RDMA pins memory.
            capabilities: {add: [IPC_LOCK]}
