# Two models behind one host name, as https://llm.example.com/large/v1 and /small/v1.
# Needs a Gateway named `public`.
# Hardware: GPUs of 24 GB, one for each replica.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: large
spec:
  model: Qwen/Qwen3-4B
  engine:
    resources:
      requests: {cpu: 2, memory: 12Gi, ephemeral-storage: 20Gi}
  # For a gateway that learns late of a pod's end.
  drain: {deregistrationSeconds: 5}
---
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: small
spec:
  model: Qwen/Qwen3-1.7B
  engine:
    resources:
      requests: {cpu: 2, memory: 12Gi, ephemeral-storage: 20Gi}
  drain: {deregistrationSeconds: 5}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: models
spec:
  parentRefs:
    - name: public
  hostnames: [llm.example.com]
  rules:
    - matches:
        - path: {type: PathPrefix, value: /large/v1}
      filters:
        - type: URLRewrite
          urlRewrite:
            path: {type: ReplacePrefixMatch, replacePrefixMatch: /v1}
      backendRefs:
        - {name: large, port: 8000}
      timeouts: {request: 30m}
    - matches:
        - path: {type: PathPrefix, value: /small/v1}
      filters:
        - type: URLRewrite
          urlRewrite:
            path: {type: ReplacePrefixMatch, replacePrefixMatch: /v1}
      backendRefs:
        - {name: small, port: 8000}
      timeouts: {request: 30m}
