# For latency.yaml, whose own autoscaler then only measures. Needs the chart's metricsApi.enabled.
# With KEDA, use max(llmscaler_replicas_needed{namespace="default", llmdeployment="qwen"}) in
# keda.yaml, and a threshold of 1.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: qwen
spec:
  scaleTargetRef: {apiVersion: llmscaler.dev/v1alpha1, kind: LLMDeployment, name: qwen}
  minReplicas: 1
  maxReplicas: 16
  metrics:
    - type: Object
      object:
        describedObject: {apiVersion: llmscaler.dev/v1alpha1, kind: LLMDeployment, name: qwen}
        metric: {name: llmscaler_replicas_needed}
        target: {type: AverageValue, averageValue: "1"}
