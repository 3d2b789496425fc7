# No Service is made, so yours can be of any type. One of that name is never taken over.
# Hardware: one GPU of 24 GB for each replica, on any network.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-4B
  engine:
    resources:
      requests: {cpu: 2, memory: 10Gi}
  service:
    enabled: false
---
apiVersion: v1
kind: Service
metadata:
  name: qwen
spec:
  type: NodePort
  selector:
    # On the pods that take requests: engines' leaders and the activator, or else the balancers.
    llmscaler.dev/service: qwen
  ports:
    - {name: http, port: 80, targetPort: 8000}
