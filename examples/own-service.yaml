# No Service is made, so yours can be of any type. One of that name is never taken over.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-8B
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
    # On the pods that take requests: engines' leaders, and the activator.
    llmscaler.dev/service: qwen
  ports:
    - {name: http, port: 80, targetPort: 8000}
