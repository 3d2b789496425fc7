# A large mixture-of-experts model with data-parallel attention and expert parallelism.
# Hardware: one node with eight H200s (141 GB each) and NVLink for each replica, on any network.
# Needs a ReadWriteMany claim `models` of 800 GB or more.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: deepseek
spec:
  model: deepseek-ai/DeepSeek-V3.1
  engine:
    dataParallel: 8
    args: [--enable-expert-parallel, --max-model-len=65536]
    resources:
      requests: {cpu: 64, memory: 512Gi}
  cache:
    claimName: models
  health:
    # The first pod downloads the weights.
    startupTimeoutSeconds: 7200
