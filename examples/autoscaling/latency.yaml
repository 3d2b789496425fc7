# Needs nothing installed. Try it on a log of your own with `llmscaler simulate`.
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
  balancer: {}
  autoscaling:
    maxReplicas: 16
    latency: {firstTokenSeconds: 2, perTokenSeconds: 0.05}
    schedules:
      - {minReplicas: 3, days: [Mon, Tue, Wed, Thu, Fri], start: "08:00", end: "18:00", timeZone: Europe/Berlin}
