# One engine of 2 to 8 GPUs, resized in place. Build the image from the Dockerfile beside this file.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: moe
spec:
  model: Qwen/Qwen3-30B-A3B
  replicas: 2
  engine:
    image: registry.example.com/vllm-ray:v0.33.0
  elastic:
    minRanksPerEngine: 2
    maxRanksPerEngine: 8
