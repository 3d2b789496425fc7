# Needs the chart's metricsApi.enabled, or prometheus-adapter with the values beside this file.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: qwen
spec:
  scaleTargetRef: {apiVersion: llmscaler.dev/v1alpha1, kind: LLMDeployment, name: qwen}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    # An Object metric with AverageValue divides by ranks, so it suits both modes.
    - type: Object
      object:
        describedObject: {apiVersion: llmscaler.dev/v1alpha1, kind: LLMDeployment, name: qwen}
        metric: {name: llmscaler_requests_in_flight}
        target: {type: AverageValue, averageValue: "32"}
