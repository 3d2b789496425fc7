# One engine over two nodes: a pod on each, with eight ranks in it.
# Hardware: for each replica, two nodes with eight H100s (80 GB each), joined by InfiniBand or RoCE.
# Needs a ReadWriteMany claim `models` of 800 GB or more.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: deepseek
spec:
  model: deepseek-ai/DeepSeek-V3.1
  engine:
    dataParallel: 16
    nodes: 2
    # Use the label that marks the nodes of one RDMA fabric.
    topologyKey: topology.kubernetes.io/zone
    args: [--enable-expert-parallel, --max-model-len=65536]
    resources:
      requests: {cpu: 64, memory: 512Gi}
      # Use the name that your RDMA device plugin gives it.
      limits: {rdma/ib: 1}
  # It moves the replies of an engine that loses a pod.
  balancer: {}
  cache:
    claimName: models
  health:
    startupTimeoutSeconds: 7200
  podTemplate:
    spec:
      containers:
        - name: engine
          securityContext:
            # RDMA pins memory.
            capabilities: {add: [IPC_LOCK]}
