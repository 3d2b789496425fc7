# Needs a ReadWriteMany claim `models` of 150 GB or more, and this Secret:
#   kubectl create secret generic llama --from-literal=hf-token=... --from-literal=api-key=...
# Hardware: four GPUs of 80 GB on one node for each replica, best with NVLink, on any network.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: llama
spec:
  model: meta-llama/Llama-3.3-70B-Instruct
  engine:
    tensorParallel: 4
    args: [--max-model-len=32768]
    resources:
      requests: {cpu: 16, memory: 128Gi}
    hfTokenSecretRef: {name: llama, key: hf-token}
    apiKeySecretRef: {name: llama, key: api-key}
  cache:
    claimName: models
  health:
    # The first pod downloads the weights.
    startupTimeoutSeconds: 3600
