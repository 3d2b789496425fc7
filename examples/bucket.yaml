# vLLM streams the weights from a bucket, so a pod needs no disk for them.
# Hardware: one GPU of 24 GB for each replica, on EKS with Pod Identity or IRSA.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: weights
  annotations:
    # A role that may read the bucket.
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/read-weights
---
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: s3://example-weights/Qwen3-4B
  engine:
    args: [--load-format=runai_streamer, --served-model-name=Qwen/Qwen3-4B]
    resources:
      requests: {cpu: 4, memory: 16Gi}
  podTemplate:
    spec:
      serviceAccountName: weights
