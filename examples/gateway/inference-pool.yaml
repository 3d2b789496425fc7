# A model in an InferencePool that sleeps at zero. The selector takes in the activator, which holds
# the first requests. Needs a Gateway named `public`, and an endpoint picker as the Service
# `qwen-picker`.
# Hardware: one GPU of 24 GB for each replica.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-4B
  engine:
    resources:
      requests: {cpu: 2, memory: 12Gi, ephemeral-storage: 20Gi}
  autoscaling: {minReplicas: 0, maxReplicas: 8}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: qwen
spec:
  selector:
    matchLabels: {llmscaler.dev/service: qwen}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: qwen-picker
    port: {number: 9002}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: qwen
spec:
  parentRefs:
    - name: public
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: qwen}
      # It must cover a wake-up from zero.
      timeouts: {request: 30m}
